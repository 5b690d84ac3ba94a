"""The CPU backend with compiled loops. The bits are the same, so NumPy stands in while a loop compiles."""

import importlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from gradwire_workers.backends.backend import Blocks
from gradwire_workers.backends.cpu.numpy_backend import Loop, NumpyBackend
from gradwire_workers.backends.kernels import Kernel

_log = logging.getLogger("gradwire.numba")

_compiler = ThreadPoolExecutor(1, "gradwire-compile")


def _not_compiled() -> None:
    """Stands in for a loop that NumPy has no form of."""


class NumbaBackend(NumpyBackend):
    name = "numba"

    def __init__(self, reason: str = "", *, wait: bool = False) -> None:
        """With `wait`, each loop is compiled before its first use."""
        super().__init__(reason)
        self._blocking = wait
        self._loops: dict[object, Any] = {}
        self._builds: dict[object, Future[None]] = {}

    def prepare(self) -> None:
        self._start("first", lambda: None, "first_loop")
        if build := self._builds.get("first"):
            build.result()

    def _kernel_loop(self, kernel: Kernel) -> Callable[..., bool]:
        return self._loops.get(kernel) or self._start(kernel, super()._kernel_loop(kernel), "kernel_loop")

    def _terms_loop(self, kernel: Kernel) -> Callable[..., None]:
        return self._loops.get(kernel) or self._start(kernel, super()._terms_loop(kernel), "terms_loop")

    def _sum_loop(self, dtype: np.dtype) -> Loop:
        return self._loops.get(dtype) or self._start(dtype, super()._sum_loop(dtype), "sum_loop")

    def _block_sums_within(self, whole: np.ndarray, blocks: Blocks) -> np.ndarray:
        key = ("bounded sums", whole.dtype.name)
        loop = self._loops.get(key) or self._start(key, _not_compiled, "bounded_sum_loop")
        if loop is _not_compiled:
            return super()._block_sums_within(whole, blocks)
        sums = np.empty(len(blocks.owners))
        loop(whole, blocks.bounds, sums)
        return sums

    def _cast_loop(self, source: np.dtype, target: np.dtype) -> Loop:
        key = source, target
        return self._loops.get(key) or self._start(key, super()._cast_loop(source, target), "cast_loop")

    def _accumulate_loop(self, dtype: np.dtype) -> Callable[..., None]:
        key = ("accumulate", dtype.name)
        return self._loops.get(key) or self._start(key, super()._accumulate_loop(dtype), "accumulate_loop")

    def _start(self, key: object, stand_in: Callable[..., Any], builder: str) -> Callable[..., Any]:
        """Has `builder`, from `numba_loops`, make the loop for `key`. Returns the one to use for now."""

        def build() -> None:
            loops = importlib.import_module(f"{__package__}.numba_loops")  # importing Numba is slow too
            self._loops[key] = getattr(loops, builder)(key) or stand_in

        def build_in_background() -> None:
            if not threading.main_thread().is_alive():
                return  # the process is waiting to exit
            try:
                build()
            except Exception:
                self._loops[key] = stand_in
                _log.exception("Numba could not compile a loop, so NumPy goes on computing it")

        if self._blocking:
            build()
        elif key not in self._builds:
            self._builds[key] = _compiler.submit(build_in_background)
        return self._loops.get(key, stand_in)  # type: ignore[no-any-return]
