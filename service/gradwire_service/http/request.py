"""A request, with all that the routes need to serve it."""

from functools import lru_cache
from urllib.parse import parse_qsl, unquote

from fastapi import Request
from starlette.types import Receive, Scope

from gradwire.errors import Invalid
from gradwire_service.http.context import Context
from gradwire_service.http.peer import Peer
from gradwire_workers.runtime import names
from gradwire_workers.runtime.schema import Model, quoted
from gradwire_workers.tokens import Participant

REQUEST_KEY = "gradwire.request"


class HttpRequest(Request):
    """`participant` and `token` are set once a participant's token has been verified."""

    def __init__(self, scope: Scope, receive: Receive, context: Context, peer: Peer) -> None:
        super().__init__(scope, receive)
        self.context = context
        self.fleet = context.fleet
        self.peer = peer
        self.hold = peer.hold
        self.raw_headers: dict[bytes, bytes] = dict(scope["headers"])
        self.participant: Participant | None = None
        self.token: str | None = None

    @staticmethod
    def of(scope: Scope) -> HttpRequest:
        """For code that FastAPI calls, which passes only the scope along."""
        request: HttpRequest = scope[REQUEST_KEY]
        return request

    def header(self, name: bytes) -> str:
        """The header with this lower-case name, or "". Starlette's own lookup is several times slower."""
        return self.raw_headers.get(name, b"").decode("latin-1")

    @property
    def session_name(self) -> str:
        """Routes match the path as it was sent, so that a name may hold an escaped slash."""
        return _decoded(self.scope["path_params"]["name"])

    def query[Q: Model](self, model: type[Q]) -> Q:
        given: dict[str, str] = {}
        for name, value in parse_qsl(self.scope["query_string"].decode("latin-1"), keep_blank_values=True):
            if name in given:
                raise Invalid(f"the query gives {quoted(name)} twice")
            given[name] = value
        return model.parse(given, "query")

    async def until_disconnected(self) -> None:
        """Returns when the client has hung up. Call it only once the body has been read."""
        while (await self.receive())["type"] != "http.disconnect":
            pass


@lru_cache(4096)
def _decoded(name: str) -> str:
    try:
        return names.check(unquote(name.encode("latin-1").decode(), errors="strict"))
    except UnicodeDecodeError:
        raise Invalid(f"the session's name {quoted(name)} is not percent-encoded UTF-8") from None
