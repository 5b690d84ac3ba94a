"""What a rule may do, and when two rules share a kernel."""

import numpy as np
import pytest

from gradwire_workers.backends import select
from gradwire_workers.backends.kernels import whole_kernel
from gradwire_workers.backends.trace import trace
from gradwire_workers.rules import resolve
from tests.workers.rules.trainer import Tensor


@pytest.mark.parametrize(
    ("function", "says"),
    [(np.exp, "numpy.exp"), (np.sum, "numpy.sum"), (lambda x: x if x > 0 else -x, "cannot branch")],
)
def test_what_would_differ_between_backends_is_refused(function, says):
    with pytest.raises(TypeError, match=says):
        trace(lambda h, x: ({0: function(x)}, x == x), "float32", 1, [])


def kernel(**settings):
    return whole_kernel(Tensor(select("numpy"), resolve(settings), [1.0]).update([1.0]))


def test_numbers_and_names_share_a_kernel_and_switches_do_not():
    adam = kernel(name="adam")
    assert kernel(name="adam", lr=0, betas=(0, 0.5), eps=1) is adam
    assert kernel(name="fedadam", preset="flower") is adam
    assert kernel(name="adam", amsgrad=True) is not adam
