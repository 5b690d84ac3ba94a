"""One turn of a participant: what it trains from, and what it sends."""

import copy
import logging
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gradwire import dtypes, spelling
from gradwire._bodies import Tensors, as_array, ties
from gradwire._io import Connection
from gradwire._plans import Plan
from gradwire._site.participant import Participant
from gradwire.compression import compress, wide
from gradwire.dtypes import Tensor
from gradwire.errors import AlreadyContributed, BudgetSpent, Conflict, Invalid, NotInCohort, Stale
from gradwire.parameters import Parameters

if TYPE_CHECKING:
    from gradwire._site.secure import SecureRound

_log = logging.getLogger("gradwire")


class RoundCalls:
    """Until its contribution is answered, the participant counts as sitting this round out."""

    def __init__(self, participant: Participant, parameters: Parameters, io: Connection) -> None:
        self._io: Any = io
        status = participant.status
        self.parameters = parameters
        self.version = parameters.version
        self.client = participant.client
        self.config: Any = copy.deepcopy(status["config"])
        self.state: dict[str, Any] = participant.states.current(status["site"])
        self._participant = participant
        self._status = status
        self._secure_round = participant.secure_round
        if self._secure_round:
            # Once nothing can submit this round, as after an error or a `break`, nobody should wait for it.
            weakref.finalize(self, io.try_once, self._secure_round.farewell, os.getpid())
        tensors = status["tensors"]
        self._frozen = {name: parameters[name] for name, tensor in tensors.items() if tensor["frozen"]}
        as_deltas = self._secure_round or participant.compression or status["mode"] == "buffered"
        # A copy, because the caller may train `parameters` in place.
        self._base = {
            name: parameters[name].copy()
            for name, tensor in tensors.items()
            if as_deltas and not tensor["frozen"] and (self._secure_round or not tensor["buffer"])
        }
        participant.sat_out = participant.place

    def _report(self, metrics: Mapping[str, Any], *, weight: float | None = None) -> Plan[bool]:
        """Reports this site's scores for `parameters`. False means that the session does not keep them."""
        if self._secure_round or self._status["privacy"]:
            return False
        try:
            reply = yield from self._participant.session._evaluate(
                metrics,
                version=self.version,
                weight=weight,
                client=self.client,
                session_id=self._status["id"],
            )
        except Stale:
            return False
        return "ignored" not in reply

    def _submit(
        self, parameters: Tensors, *, weight: float | None = None, metrics: Mapping[str, Any] | None = None
    ) -> Plan[bool]:
        """Contributes the trained `parameters`. False means that it came too late, and the loop moves on."""
        participant = self._participant
        if not isinstance(parameters, Mapping):
            raise Invalid(f"tensors are a mapping of name to array, not a {type(parameters).__name__}")
        trained = {name: as_array(name, value) for name, value in parameters.items()}
        tied = self._status["settings"]["tied"] | (ties(parameters) or {})
        trained = self._without_frozen(
            spelling.respelled(trained, spelling.speller(self._status["tensors"], tied))
        )
        if self._secure_round:
            is_in = yield from self._submit_masked(self._secure_round, trained, weight)
        else:
            is_in = yield from self._submit_plain(trained, weight, metrics)
        participant.sat_out = None
        participant.is_in_round = is_in and self._status["mode"] == "rounds"
        return is_in

    def _submit_masked(
        self, secure: "SecureRound", trained: dict[str, Tensor], weight: float | None
    ) -> Plan[bool]:
        if secure.is_masked:
            return False
        if unknown := trained.keys() - self._base.keys():
            raise Invalid(f"the session has no tensor {min(unknown)!r}")
        vector = secure.encode({name: self._delta(name, tensor) for name, tensor in trained.items()}, weight)
        tag = self._participant.states.stage(self.state)
        is_in = yield from secure.contribute(vector, tag)
        self._participant.turn = secure.turn
        return is_in

    def _submit_plain(
        self, trained: dict[str, Tensor], weight: float | None, metrics: Mapping[str, Any] | None
    ) -> Plan[bool]:
        participant = self._participant
        tensors, errors = self._upload(trained)
        try:
            reply = yield from participant.session._submit(
                client=self.client,
                base_version=self.version,
                session_id=self._status["id"],
                weight=weight,
                metrics=metrics,
                tag=participant.states.stage(self.state),
                **tensors,
            )
        except (Stale, NotInCohort, AlreadyContributed, BudgetSpent):
            participant.own = None  # After a rewind, an elastic client starts from the session again.
            return False
        except (Invalid, Conflict):
            now = yield from participant.session._json("GET", "", query={"until_version": 0})
            if now["revision"] == self._status["revision"]:
                raise
            return False  # It was made for settings that the session no longer has.
        participant.errors = errors
        participant.own = reply if len(reply) else None  # Only elastic mode answers with tensors.
        return True

    def _without_frozen(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in self._frozen.keys() & trained.keys():
            given = trained[name]
            if not np.array_equal(given, self._frozen[name].astype(given.dtype, copy=False)):
                _log.warning(
                    "gradwire leaves out this site's change to %r, which the session has frozen", name
                )
                break
        return {name: tensor for name, tensor in trained.items() if name not in self._frozen}

    def _upload(self, trained: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The tensor fields to send, and the rounding errors to carry on if they are accepted."""
        if not self._base:
            return {"parameters": trained}, {}
        deltas = {name: self._delta(name, tensor) for name, tensor in trained.items() if name in self._base}
        buffers = {name: tensor for name, tensor in trained.items() if name not in self._base}
        if not self._participant.compression:
            return {"deltas": deltas, "buffers": buffers}, {}
        small = compress(deltas, self._participant.compression, self._participant.errors)
        return {"deltas": small.deltas, "scales": small.scales, "buffers": buffers}, small.errors

    def _delta(self, name: str, trained: Tensor) -> Tensor:
        base = self._base[name]
        if trained.shape != base.shape:
            raise Invalid(f"parameters {name!r} has shape {list(trained.shape)}, not {list(base.shape)}")
        if not dtypes.is_float(base.dtype):
            return np.asarray((trained.astype(np.int64) - base.astype(np.int64)), np.float64)
        if trained.dtype.kind not in "iub" and trained.itemsize < base.itemsize:
            base = base.astype(trained.dtype)  # so that rounding is not mistaken for learning
        dtype = wide(self._base[name])
        trained = trained.astype(dtype, copy=False)
        base = base.astype(dtype, copy=False)
        if not self._status["tensors"][name]["buffer"]:
            return np.asarray(trained - base)
        with np.errstate(invalid="ignore"):  # A buffer's infinity that stays is no change.
            return np.where(trained == base, 0, trained - base)
