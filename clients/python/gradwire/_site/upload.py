"""From a site's trained tensors to what it sends: whole parameters, or their changes since the base."""

import logging
from typing import Any

import numpy as np

from gradwire import dtypes, spelling
from gradwire._array_bodies import as_array
from gradwire._bodies import Tensors, require_mapping, ties
from gradwire._calls.handle import Json
from gradwire.compression import Compression, compress, wide
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid
from gradwire.parameters import Parameters

_log = logging.getLogger("gradwire")


class Upload:
    """One round's. It copies the base that deltas need, because the caller may train that in place."""

    def __init__(
        self, status: Json, base: Parameters, compression: Compression | None, is_secure: bool
    ) -> None:
        self._status = status
        self._compression = compression
        self._frozen: dict[str, Tensor] = {}
        self._base: dict[str, Tensor] = {}
        as_deltas = compression or status["mode"] == "buffered"
        for name, tensor in status["tensors"].items():
            if tensor["frozen"]:
                self._frozen[name] = base[name]
            elif is_secure or (as_deltas and not tensor["buffer"]):
                self._base[name] = base[name].copy()

    def trained(self, parameters: Tensors) -> dict[str, Tensor]:
        """The caller's tensors as arrays under the session's names, without the frozen ones."""
        require_mapping(parameters)
        arrays = {name: as_array(name, value) for name, value in parameters.items()}
        tied = self._status["settings"]["tied"] | (ties(parameters) or {})
        spelled = spelling.speller(self._status["tensors"], tied)
        return self._without_frozen(spelling.respelled(arrays, spelled))

    def plain_fields(
        self, trained: dict[str, Tensor], errors: dict[str, Tensor]
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The tensor fields to send, and the rounding errors to carry on if they are accepted."""
        if not self._base:
            return {"parameters": trained}, {}
        deltas = self.deltas({name: tensor for name, tensor in trained.items() if name in self._base})
        buffers = {name: tensor for name, tensor in trained.items() if name not in self._base}
        if not self._compression:
            return {"deltas": deltas, "buffers": buffers}, {}
        small = compress(deltas, self._compression, errors)
        return {"deltas": small.deltas, "scales": small.scales, "buffers": buffers}, small.errors

    def deltas(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        if unknown := trained.keys() - self._base.keys():
            raise Invalid(f"the session has no tensor {min(unknown)!r}")
        return {name: self._delta(name, tensor) for name, tensor in trained.items()}

    def _without_frozen(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in self._frozen.keys() & trained.keys():
            given = trained[name]
            if not np.array_equal(given, self._frozen[name].astype(given.dtype, copy=False)):
                _log.warning(
                    "gradwire leaves out this site's change to %r, which the session has frozen", name
                )
                break
        return {name: tensor for name, tensor in trained.items() if name not in self._frozen}

    def _delta(self, name: str, trained: Tensor) -> Tensor:
        base = self._base[name]
        if trained.shape != base.shape:
            raise Invalid(f"parameters {name!r} has shape {list(trained.shape)}, not {list(base.shape)}")
        if not dtypes.is_float(base.dtype):
            return np.asarray(trained.astype(np.int64) - base.astype(np.int64), np.float64)
        if trained.dtype.kind not in "iub" and trained.itemsize < base.itemsize:
            base = base.astype(trained.dtype)  # Rounding must not be mistaken for learning.
        dtype = wide(self._base[name])
        trained = trained.astype(dtype, copy=False)
        base = base.astype(dtype, copy=False)
        if not self._status["tensors"][name]["buffer"]:
            return np.asarray(trained - base)
        with np.errstate(invalid="ignore"):  # A buffer's infinity that stays is no change.
            return np.where(trained == base, 0, trained - base)
