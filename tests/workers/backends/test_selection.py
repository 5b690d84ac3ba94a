"""Choosing a backend, and what happens before its kernels are compiled."""

import subprocess
import sys
import threading

import numpy as np
import pytest

from gradwire.errors import Invalid
from gradwire_workers.backends import select
from gradwire_workers.backends.cpu import numba_backend, numba_loops
from gradwire_workers.rules import resolve
from tests.workers.rules.trainer import Tensor

SGD = resolve({"name": "sgd", "lr": 1})


@pytest.mark.parametrize(("device", "says"), [("tpu", "unknown device 'tpu'"), ("cuda:999", "CuPy|cuda:999")])
def test_a_device_that_cannot_run_is_refused(device, says):
    with pytest.raises(Invalid, match=says):
        select(device)


def test_auto_falls_back_and_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert select("auto").name == "numba" and "CuPy is not installed" in select("auto").reason
    monkeypatch.setitem(sys.modules, "numba", None)
    assert select("auto").name == "numpy" and "Numba is not installed" in select("auto").reason
    with pytest.raises(Invalid, match="Numba cannot be loaded"):
        select("numba")


def test_starting_does_not_import_numba():
    code = "import sys; sys.modules['cupy'] = None; from gradwire_workers.backends import select"
    check = "assert select('auto').name == 'numba' and 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{code}; {check}"], check=True)


def settle():
    numba_backend._compiler.submit(int).result()


def test_numpy_computes_until_the_loop_is_compiled(monkeypatch):
    go, calls, compile_loop = threading.Event(), [], numba_loops.kernel_loop

    def held_back(kernel):
        go.wait(60)
        loop = compile_loop(kernel)
        return lambda *arguments: calls.append(kernel) or loop(*arguments)

    monkeypatch.setattr(numba_loops, "kernel_loop", held_back)
    tensor = Tensor(select("numba"), SGD, np.zeros(1, np.float32))
    assert tensor.step([1]) and not calls
    go.set()
    settle()
    assert tensor.step([1]) and calls
    assert tensor.values == -2


def test_numpy_goes_on_if_numba_fails(monkeypatch, caplog):
    monkeypatch.setattr(numba_loops, "kernel_loop", lambda kernel: 1 / 0)
    tensor = Tensor(select("numba"), SGD, np.zeros(1, np.float32))
    assert tensor.step([1])
    settle()
    assert tensor.step([1]) and tensor.values == -2
    assert caplog.text.count("could not compile") == 1
