"""Rules, dtypes and wrapper options that between them need every kernel of the table."""

from typing import NamedTuple

import numpy as np

from gradwire_workers.backends.cpu.numpy_backend import NumpyBackend
from gradwire_workers.rules import Rule, resolve
from tests.workers.rules.table import CAUTIOUS_TABLE, TABLE
from tests.workers.rules.trainer import Tensor


class Variant(NamedTuple):
    label: str
    rule: Rule
    dtype: type
    wrapped: bool  # with clipping and noise

    def options(self, noise):
        return {"clip_value": 1.5, "scale": 0.3, "noise": noise} if self.wrapped else {}


class _Recorder(NumpyBackend):
    def __init__(self):
        self.kernels = {}

    def _kernel_loop(self, kernel):
        self.kernels[kernel] = None
        return super()._kernel_loop(kernel)

    def _terms_loop(self, kernel):
        self.kernels[kernel] = None
        return super()._terms_loop(kernel)


def _distinct():
    recorder, variants = _Recorder(), []
    rules = {str(row): resolve(row.settings) for row in TABLE + CAUTIOUS_TABLE}
    candidates = [Variant(label, rule, np.float32, False) for label, rule in rules.items()]
    for name in ("adam", "rprop", "ftrl", "adafactor", "lamb", "muon", "prodigy"):  # every operation
        candidates.append(Variant(f"{name}-float64-wrapped", resolve({"name": name}), np.float64, True))
    candidates.append(Variant("adam-float32-wrapped", resolve({"name": "adam"}), np.float32, True))
    for variant in candidates:
        known, ones = len(recorder.kernels), np.ones((5, 5), variant.dtype)
        tensor = Tensor(recorder, variant.rule, ones)
        for _ in range(2):  # SOAP's first update is not like the others.
            tensor.step(ones, **variant.options(ones))
        if len(recorder.kernels) > known:
            variants.append(variant)
    for name in ("adam", "soap"):  # with the average in the update's own pass, and in another
        ones = np.ones((5, 5), np.float32)
        Tensor(recorder, resolve({"name": name}), ones).step(ones, average=ones.copy(), average_share=0.5)
    return variants, list(recorder.kernels)


VARIANTS, KERNELS = _distinct()
