"""A site's way through the phases of one secure round."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gradwire._bodies import body
from gradwire._calls.handle import Handle, Json, poll_s
from gradwire._plans import Plan, Server
from gradwire.dtypes import Tensor
from gradwire.errors import BudgetSpent, Invalid, NotInCohort, Stale
from gradwire.secure import vectors
from gradwire.secure.binding import Binding
from gradwire.secure.member import Member


def leave(session: Handle, client: str, session_id: str, number: int) -> Plan[None]:
    """Tells the others not to wait for this site."""
    fields = {"client": client, "session_id": session_id, "round": number}
    with suppress(Stale):
        yield from session._json("POST", "/secure/leave", body(fields))


class SecureRound:
    """Its secrets are only ever in memory, so a site that restarts leaves the round."""

    def __init__(self, session: Handle, client: str, status: Json, number: int) -> None:
        self._session = session
        self._status = status
        self._member = Member(Binding(status["id"], number), client)
        self.turn = ""
        self.is_masked = False

    def farewell(self, server: Server) -> Plan[None]:
        """Leaves the round through `server`, unless the site has sent its update."""
        binding = self._member.binding
        if not self.is_masked:
            session = Handle(server, self._session.name)
            yield from leave(session, self._member.client, binding.session_id, binding.round)

    def _send(self, message: str, fields: Mapping[str, Any], **tensors: Mapping[str, Tensor]) -> Plan[bool]:
        """False if the round has gone on without this site."""
        binding = self._member.binding
        address = {"client": self._member.client, "session_id": binding.session_id, "round": binding.round}
        try:
            reply = yield from self._session._json(
                "POST", f"/secure/{message}", body({**address, **fields}, **tensors)
            )
        except Stale, NotInCohort, BudgetSpent:
            return False
        self.turn = reply["turn"]
        return True

    def _view(self, present: str, wanted: str, end: float = math.inf) -> Plan[Json | None]:
        """What the `wanted` phase needs, once the `present` one is over. None if this site is not in it."""
        binding = self._member.binding
        while True:
            wait_s = poll_s(end)
            query = {"client": self._member.client, "turn": self.turn, "wait": wait_s}
            view = yield from self._session._json("GET", "/secure", query=query, wait_s=wait_s)
            # The turn of a later round is not one to wait out: that round may be waiting for this site.
            if Binding(view["session_id"], view["round"]) != binding or not view["is_member"]:
                return None
            self.turn = view["turn"]
            if view["phase"] != present:
                return view if view["phase"] == wanted else None
            if time.monotonic() >= end:
                yield from leave(self._session, self._member.client, binding.session_id, binding.round)
                return None

    def join(self, version: int, end: float) -> Plan[bool]:
        """Exchanges keys and shares. True if this site is then to train."""
        member = self._member
        fields = {"base_version": version, "revision": self._status["revision"], **member.keys()}
        if not (yield from self._send("keys", fields)):
            return False
        view = yield from self._view("keys", "shares", end)
        if view is None:
            return False
        if not (yield from self._send("shares", {"shares": member.deal(view["members"], view["threshold"])})):
            return False
        view = yield from self._view("shares", "update")
        if view is None:
            return False
        member.receive(view["shares"])
        return True

    def encode(self, deltas: Mapping[str, Tensor], weight: float | None) -> Tensor:
        """The vector, not yet masked. Under privacy all weigh alike, the site clips, and buffers stay."""
        privacy = self._status["privacy"]
        shapes = {
            name: tensor["shape"]
            for name, tensor in self._status["tensors"].items()
            if not tensor["frozen"] and not (privacy and tensor["buffer"])
        }
        deltas = {name: delta for name, delta in deltas.items() if name in shapes}
        if privacy:
            return vectors.encode(shapes, deltas, 1.0, self._member.dealers, privacy["clip_norm"])
        try:
            weight = 1.0 if weight is None else float(weight)
        except TypeError, ValueError:
            raise Invalid(f"weight is a number, unlike {weight!r}") from None
        return vectors.encode(shapes, deltas, weight, self._member.dealers)

    def contribute(self, vector: Tensor, tag: str | None) -> Plan[bool]:
        """Sends the vector masked, and stays to help unmask the sum. False if it cannot count."""
        self._member.mask(vector)
        self.is_masked = True
        if not (yield from self._send("update", {"tag": tag}, masked={"vector": vector})):
            return False
        view = yield from self._view("update", "unmask")
        if view:
            yield from self._send("unmask", self._member.reveal(view["survivors"], view["dropped"]))
        return True
