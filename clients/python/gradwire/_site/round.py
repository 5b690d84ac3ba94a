"""One turn of a participant: what it trains from, and what it sends."""

import copy
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gradwire import _lazy
from gradwire._bodies import Tensors
from gradwire._connection import Connection
from gradwire._plans import Plan
from gradwire._site.participant import Participant
from gradwire.dtypes import Tensor
from gradwire.errors import AlreadyContributed, BudgetSpent, Conflict, Invalid, NotInCohort, Stale
from gradwire.parameters import Parameters

if TYPE_CHECKING:
    from gradwire._site.secure import SecureRound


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
        is_secure = self._secure_round is not None
        self._upload = _lazy.site_upload.Upload(status, parameters, participant.compression, is_secure)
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
        trained = self._upload.trained(parameters)
        if self._secure_round:
            is_in = yield from self._submit_masked(self._secure_round, trained, weight)
        else:
            is_in = yield from self._submit_plain(trained, weight, metrics)
        participant.sat_out = None
        participant.is_in_round = is_in and self._status["mode"] == "rounds"
        return is_in

    def _submit_masked(
        self, secure: SecureRound, trained: dict[str, Tensor], weight: float | None
    ) -> Plan[bool]:
        if secure.is_masked:
            return False
        vector = secure.encode(self._upload.deltas(trained), weight)
        tag = self._participant.states.stage(self.state)
        is_in = yield from secure.contribute(vector, tag)
        self._participant.turn = secure.turn
        return is_in

    def _submit_plain(
        self, trained: dict[str, Tensor], weight: float | None, metrics: Mapping[str, Any] | None
    ) -> Plan[bool]:
        participant = self._participant
        tensors, errors = self._upload.plain_fields(trained, participant.errors)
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
        except Stale, NotInCohort, AlreadyContributed, BudgetSpent:
            participant.own = None  # After a rewind, an elastic client starts from the session again.
            return False
        except Invalid, Conflict:
            now = yield from participant.session._json("GET", "", query={"until_version": 0})
            if now["revision"] == self._status["revision"]:
                raise
            return False  # It was made for settings that the session no longer has.
        participant.errors = errors
        participant.own = reply if len(reply) else None  # Only elastic mode answers with tensors.
        return True
