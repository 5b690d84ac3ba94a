"""A federated participant's loop, as plans: when it may train, and what it sends."""

import copy
import logging
import math
import time
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from gradwire import spelling
from gradwire._bodies import Tensors, as_array, ties
from gradwire._calls import Json, SessionCalls
from gradwire._plans import Plan
from gradwire.compression import Compression, compress, wide
from gradwire.dtypes import Tensor
from gradwire.errors import AlreadyContributed, Conflict, Invalid, NotInCohort, Stale
from gradwire.parameters import Parameters

_log = logging.getLogger("gradwire")

# Only a new version ends a long poll. An abandoned round or a new cohort shows in the status between polls.
_FIRST_POLL_S = 0.25
_LONGEST_POLL_S = 4.0


class LoopOptions(TypedDict, total=False):
    until_version: int | None
    compression: Compression | None
    timeout_s: float


class Participant:
    """What a client remembers from one round to the next."""

    def __init__(
        self,
        session: SessionCalls,
        client: str | int,
        until_version: int | None = None,
        compression: Compression | None = None,
        timeout_s: float = math.inf,
    ) -> None:
        if compression:
            compress({}, compression)  # so that a misspelling is found before any training
        self.session = copy.copy(session)
        self.session._outage_s = timeout_s
        self.client = str(client)
        self.compression = compression
        self._last_version = math.inf if until_version is None else until_version
        self._timeout_s = timeout_s
        self.status: Json = {}
        self._admitted_under = ""  # while this revision holds, the next round needs no look at the status
        self._usual_wait_s = 0.0
        self.errors: dict[str, Tensor] = {}
        self.own: Parameters | None = None  # in elastic mode a client goes on from its own parameters
        self.place = (0, 0)  # the version and the round, as last seen
        self.sat_out: tuple[int, int] | None = None  # a place that it was offered, and did not contribute to
        self.awaited: int | None = None  # the version of an open round that it has contributed to

    def next_base(self) -> Plan[Parameters | None]:
        """The parameters to train from, once this client may contribute; None after the last version."""
        start = time.monotonic()
        end = start + self._timeout_s
        wait_s = min(_FIRST_POLL_S + 2 * self._usual_wait_s, _LONGEST_POLL_S)
        contributed_to = self.awaited
        self.awaited = None
        after = contributed_to
        base = None
        while True:
            if after is not None:
                base = yield from self.session._poll(after, max(0, min(wait_s, end - time.monotonic())))
                wait_s = min(2 * wait_s, _LONGEST_POLL_S)
            if base and after == contributed_to and base.info.get("revision") == self._admitted_under:
                # Its round has closed and nothing else has changed, so the status would tell nothing new.
                self.place = base.version, base.info["round"]
                self._usual_wait_s = max(time.monotonic() - start, 0.8 * self._usual_wait_s)
                return base if base.version < self._last_version else None
            status = yield from self.session._status()
            if status["id"] != self.status.get("id"):
                base = None
            self._note_status(status)
            if status["version"] >= self._last_version:
                return None
            if self._may_contribute(status):
                self._admitted_under = status["revision"]
                base = yield from self._base_for(status, base)
                if base:
                    return base if base.version < self._last_version else None
                after = None
            elif time.monotonic() >= end:
                raise TimeoutError(f"client {self.client!r} had no round to join in {self._timeout_s} s")
            else:
                after = status["version"] if status["tensors"] else -1

    def _note_status(self, status: Json) -> None:
        if status["id"] != self.status.get("id"):  # Nothing of a replaced session carries over.
            self.own = None
            self.sat_out = None
            self.errors = {}
        if status["mode"] != "elastic":
            self.own = None
        self.status = status
        self.place = (status["version"], (status["round"] or {}).get("number", 0))
        self._require_usable(status["mode"])

    def _base_for(self, status: Json, polled: Parameters | None) -> Plan[Parameters | None]:
        """What to train from, or None if the session's tensors have changed since the status."""
        # The owner may set a frozen tensor, so those always come from the session.
        own = {
            name: tensor for name, tensor in (self.own or {}).items() if not status["tensors"][name]["frozen"]
        }
        tied = status["settings"]["tied"]
        if self.own and own.keys() == status["tensors"].keys() and not tied:
            return self.own
        base = polled
        if base is None or base.version < status["version"]:
            base = yield from self.session._parameters()
        if base.keys() - tied.keys() != status["tensors"].keys() - tied.keys():
            return None
        base.update(own | {second: own[first] for second, first in tied.items() if first in own})
        return base

    def _require_usable(self, mode: str | None) -> None:
        if mode is None:
            raise Conflict(f"session {self.session.name!r} is not federated, so it has no rounds")
        if self.compression and mode in ("async", "elastic"):
            raise Invalid(f"compression is for deltas, and {mode} mode takes whole parameters")

    def _may_contribute(self, status: Json) -> bool:
        if not status["tensors"] or self.sat_out == self.place:
            return False
        open_round = status["round"]
        if open_round is None:
            return True
        own = sum(each["client"] == self.client for each in open_round["contributions"])
        if own >= (open_round["most_each"] or math.inf):
            return False
        return open_round["cohort"] is None or self.client in open_round["cohort"]


class RoundCalls:
    """Until its contribution is answered, the participant counts as sitting this round out."""

    def __init__(self, participant: Participant, parameters: Parameters) -> None:
        self.parameters = parameters
        self.version = parameters.version
        self._participant = participant
        self._mode = participant.status["mode"]
        self._session_id = participant.status["id"]
        self._revision = participant.status["revision"]
        # A copy, because the caller may train `parameters` in place.
        as_deltas = participant.compression or self._mode == "buffered"
        tensors = participant.status["tensors"] if as_deltas else {}
        self._frozen = {
            n: parameters[n] for n, tensor in participant.status["tensors"].items() if tensor["frozen"]
        }
        optimized = {
            name for name, tensor in tensors.items() if not tensor["buffer"] and not tensor["frozen"]
        }
        self._base = {name: tensor.copy() for name, tensor in parameters.items() if name in optimized}
        participant.sat_out = participant.place

    def _submit(
        self, parameters: Tensors, *, weight: float | None = None, metrics: Mapping[str, Any] | None = None
    ) -> Plan[bool]:
        """Contributes the trained `parameters`. False means that it came too late, and the loop moves on."""
        participant = self._participant
        if not isinstance(parameters, Mapping):
            raise Invalid(f"tensors are a mapping of name to array, not a {type(parameters).__name__}")
        trained = {name: as_array(name, value) for name, value in parameters.items()}
        tied = participant.status["settings"]["tied"] | (ties(parameters) or {})
        trained = spelling.respelled(trained, spelling.speller(participant.status["tensors"], tied))
        tensors, errors = self._upload(self._without_frozen(trained))
        try:
            reply = yield from participant.session._submit(
                client=participant.client,
                base_version=self.version,
                session_id=self._session_id,
                weight=weight,
                metrics=metrics,
                **tensors,
            )
        except (Stale, NotInCohort, AlreadyContributed):
            participant.own = None  # After a rewind, an elastic client starts from the session again.
            participant.sat_out = None
            return False
        except Invalid:
            if (yield from participant.session._status())["revision"] == self._revision:
                raise
            participant.sat_out = None  # It was made for settings that the session no longer has.
            return False
        participant.errors = errors
        participant.sat_out = None
        participant.own = reply if len(reply) else None  # Only elastic mode answers with tensors.
        participant.awaited = self.version if self._mode == "rounds" else None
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
        if trained.dtype.kind not in "iub" and trained.itemsize < base.itemsize:
            base = base.astype(trained.dtype)  # so that rounding is not mistaken for learning
        dtype = wide(self._base[name])
        return np.asarray(trained.astype(dtype, copy=False) - base.astype(dtype, copy=False))
