"""A federated participant's loop, as plans: when it may train, and from what."""

import copy
import logging
import math
import time
from typing import TYPE_CHECKING, TypedDict

from gradwire import _lazy
from gradwire._calls.handle import Json, poll_s
from gradwire._calls.session import SessionCalls
from gradwire._files import FilePath
from gradwire._plans import Plan
from gradwire.dtypes import Tensor
from gradwire.errors import Conflict, Invalid
from gradwire.parameters import Parameters

if TYPE_CHECKING:
    from gradwire._site.secure import SecureRound
    from gradwire._site.state import States

_log = logging.getLogger("gradwire")

type Compression = _lazy.compression.Compression  # An alias is not evaluated, so this loads no NumPy.


class LoopOptions(TypedDict, total=False):
    until_version: int | None
    compression: Compression | None
    timeout_s: float
    state_dir: FilePath | None
    secure: bool


class Participant:
    """What a client remembers from one round to the next."""

    states: States  # It is made once the status has given the client's name.

    def __init__(
        self,
        session: SessionCalls,
        client: str | int | None,
        until_version: int | None = None,
        compression: Compression | None = None,
        timeout_s: float = math.inf,
        state_dir: FilePath | None = None,
        secure: bool = False,
    ) -> None:
        if compression:
            _lazy.compression.require_known(compression)  # Before any training, which it would waste.
        self.session = copy.copy(session)
        self.session._outage_s = timeout_s
        self.client = "" if client is None else str(client)
        self.compression = compression
        self._until_version = until_version
        self._timeout_s = timeout_s
        self._state_dir = state_dir
        self._must_be_secure = secure
        self.status: Json = {}
        self.errors: dict[str, Tensor] = {}
        self.own: Parameters | None = None  # in elastic mode a client goes on from its own parameters
        self.place = (0, 0)  # the version and the round, as last seen
        self.turn = ""
        self.sat_out: tuple[int, int] | None = None  # a place that it was offered, and did not contribute to
        self.is_in_round = False  # it has contributed to the open round, in `rounds` mode
        self.secure_round: SecureRound | None = None
        self._left_round = 0

    def _is_last(self, version: int) -> bool:
        return self._until_version is not None and version >= self._until_version

    def next_base(self) -> Plan[Parameters | None]:
        """The parameters to train from, once this client may contribute; None when the run is over."""
        end = time.monotonic() + self._timeout_s
        self.secure_round = None
        polled = yield from self._result_of_round(end)
        if polled and polled.info.get("revision") == self.status["revision"]:
            # Its round has ended and nothing else has changed, so the status would tell nothing new.
            self._note_place(polled)
            if self._is_last(polled.version):
                return None
            if (yield from self._join(polled, end)):
                return polled
        turn = None
        while True:
            status = yield from self._status(turn, end)
            if status["id"] != self.status.get("id"):
                polled = None
            self._note_status(status)
            if self._is_last(status["version"]):
                return None
            if status["privacy"] and status["privacy"]["budget_spent"]:
                _log.warning("gradwire ends the rounds of %r: its privacy budget is spent", self.session.name)
                return None
            yield from self._leave_lost_round(status)
            turn = status["turn"]
            if self._may_contribute(status):
                polled = yield from self._base_for(status, polled)
                if polled and self._is_last(polled.version):
                    return None
                if polled and (yield from self._join(polled, end)):
                    return polled
            if time.monotonic() >= end:
                raise TimeoutError(f"client {self.client!r} had no round to join in {self._timeout_s} s")

    def _wait(self, turn: str | None, end: float) -> Json:
        """The query of a long poll, or of a plain request if there is no turn to wait out."""
        wait_s = poll_s(end) if turn else None
        last = None if self._until_version is None else max(0, self._until_version)
        return {"turn": turn, "wait": wait_s, "until_version": last}

    def _status(self, turn: str | None, end: float) -> Plan[Json]:
        query = self._wait(turn, end) | {"client": self.client or None}
        return self.session._json("GET", "", query=query, wait_s=query["wait"] or 0.0)

    def _result_of_round(self, end: float) -> Plan[Parameters | None]:
        """What follows the round that this client is in, if it is likely to want that next."""
        was_in_round = self.is_in_round
        self.is_in_round = False
        if not was_in_round or self.states.is_in_use or self.status["settings"]["federation"]["sample"]:
            return None
        while True:
            query = self._wait(self.turn, end)
            received = yield from self.session._call("GET", "/parameters", query=query, wait_s=query["wait"])
            if received.status == 200:
                polled = Parameters.from_body(received.array())
                return polled if polled.version > self.place[0] else None
            if time.monotonic() >= end:
                return None

    def _note_place(self, read: Parameters) -> None:
        self.place = read.version, read.info["round"] if self.status["round"] else 0
        self.turn = read.info["turn"]

    def _note_status(self, status: Json) -> None:
        self._require_usable(status)
        self.client = status["site"]["client"]
        if not self.status:
            self.states = _lazy.site_state.States(self._state_dir, self.session.name, self.client)
        if status["id"] != self.status.get("id"):  # Nothing of a replaced session carries over.
            self.own = None
            self.sat_out = None
            self.errors = {}
            self._left_round = 0
        if status["mode"] != "elastic":
            self.own = None
        self.status = status
        self.place = (status["version"], (status["round"] or {}).get("number", 0))
        self.turn = status["turn"]

    def _require_usable(self, status: Json) -> None:
        mode = status["mode"]
        name = self.session.name
        if mode is None:
            raise Conflict(f"session {name!r} is not federated, so it has no rounds")
        if status["site"] is None:
            raise Invalid("rounds() needs the client's name, unless a token gives it")
        is_secure = bool(status["settings"]["federation"]["secure"])
        if self._must_be_secure and not is_secure:
            raise Conflict(f"session {name!r} is not secure, so this site sends it nothing")
        if self.compression and is_secure:
            raise Invalid("compression cannot be used in a secure session, where masks fill every bit")
        if self.compression and mode in ("async", "elastic"):
            raise Invalid(f"compression is for deltas, and {mode} mode takes whole parameters")

    def _may_contribute(self, status: Json) -> bool:
        if not status["tensors"] or self.sat_out == self.place:
            return False
        open_round = status["round"]
        if open_round is None:
            return True
        if open_round["secure"] and open_round["secure"]["phase"] != "keys":
            return False
        if len(open_round["contributions"]) >= (open_round["most_each"] or math.inf):
            return False
        return open_round["cohort"] is None or self.client in open_round["cohort"]

    def _base_for(self, status: Json, polled: Parameters | None) -> Plan[Parameters | None]:
        """What to train from, or None if the session has changed too much since the status."""
        # The owner may set a frozen tensor, so those always come from the session.
        own = {
            name: tensor for name, tensor in (self.own or {}).items() if not status["tensors"][name]["frozen"]
        }
        tied = status["settings"]["tied"]
        if self.own and own.keys() == status["tensors"].keys() and not tied:
            return self.own
        base = polled
        if base is None or base.version < status["version"]:
            base = yield from self.session._last_parameters()  # The status has started the round.
        if base.version != status["version"]:
            if base.info.get("revision") != status["revision"]:
                return None  # The cohort or the config may be another by now.
            self._note_place(base)
        if base.keys() - tied.keys() != status["tensors"].keys() - tied.keys():
            return None
        base.update(own | {second: own[first] for second, first in tied.items() if first in own})
        return base

    def _join(self, base: Parameters, end: float) -> Plan[bool]:
        """In a secure session, keys and shares come before the training."""
        if not self.status["settings"]["federation"]["secure"]:
            return True
        joining = _lazy.site_secure.SecureRound(self.session, self.client, self.status, self.place[1])
        self.secure_round = joining if (yield from joining.join(base.version, end)) else None
        return self.secure_round is not None

    def _leave_lost_round(self, status: Json) -> Plan[None]:
        """A member that is looking for a round has restarted, or has skipped this one."""
        secure = status["round"] and status["round"]["secure"]
        if secure and secure["members"] and secure["phase"] != "keys" and self._left_round != self.place[1]:
            yield from _lazy.site_secure.leave(self.session, self.client, status["id"], self.place[1])
            self._left_round = self.place[1]
