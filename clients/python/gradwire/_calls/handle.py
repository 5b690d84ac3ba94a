"""What all the calls on one session share: its address, and the reading of replies."""

import time
from typing import Any, Literal
from urllib.parse import quote

from gradwire._bodies import Body
from gradwire._header import MEDIA_TYPE
from gradwire._plans import Plan, Server
from gradwire._transport.messages import Received
from gradwire.errors import Invalid
from gradwire.parameters import Parameters

type Json = dict[str, Any]
type IfExists = Literal["error", "keep", "replace"]
type Version = int | str  # A number, or a label.

_POLL_S = 30.0


def poll_s(end: float) -> float:
    """How long the next long poll may wait, if the caller gives up at the monotonic time `end`."""
    return max(0.0, min(_POLL_S, end - time.monotonic()))


class Handle:
    _outage_s: float | None = None  # A participant's handle waits out an outage of up to this long.

    def __init__(self, server: Server, name: str) -> None:
        if not isinstance(name, str) or name in ("", ".", ".."):
            raise Invalid(f"{name!r} cannot be a session's name")
        self.name = name
        self._server = server
        # A proxy may decode an escaped slash, and the path might then lead to another session.
        is_in_query = "/" in name or "\\" in name
        self._path = "/sessions/-" if is_in_query else f"/sessions/{quote(name, safe='')}"
        self._query = {"name": name} if is_in_query else {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, url={self._server.url!r})"

    def _call(self, method: str, suffix: str, body: Body | None = None, **options: Any) -> Plan[Received]:
        if self._query:
            options["query"] = self._query | options.get("query", {})
        return self._server.call(method, self._path + suffix, body, outage_s=self._outage_s, **options)

    def _json(self, method: str, suffix: str, body: Body | None = None, **options: Any) -> Plan[Json]:
        reply: Json = (yield from self._call(method, suffix, body, **options)).json()
        return reply

    def _tensors(self, method: str, suffix: str, body: Body, **options: Any) -> Plan[Parameters]:
        received = yield from self._call(method, suffix, body, **options)
        if received.media_type == MEDIA_TYPE:
            return Parameters.from_body(received.array())
        return Parameters.of(received.json(), {})  # a reply with no tensors is JSON

    def _version(self, method: str, suffix: str, body: Body, **options: Any) -> Plan[int]:
        reply = yield from self._json(method, suffix, body, **options)
        return int(reply["version"])

    def _status(self) -> Plan[Json]:
        """The version, step count, resolved settings, tensors and open round."""
        return self._json("GET", "")
