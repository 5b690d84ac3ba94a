"""Who may call what. It is judged from the headers, before any of the body is read."""

import hashlib
import hmac
import ipaddress
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from gradwire.errors import Forbidden, Unauthorized
from gradwire_service.config import Config
from gradwire_service.http.request import HttpRequest
from gradwire_workers import tokens
from gradwire_workers.runtime.schema import quoted

_PUBLIC = frozenset(["/", "/docs", "/openapi.json", "/favicon.ico", "/healthz", "/readyz"])
_SESSIONS = "/v1/sessions/"
_FOR_PARTICIPANTS = frozenset(
    [
        *(("GET", path) for path in ("", "parameters", "secure")),
        *(("POST", path) for path in ("updates", "evaluations")),
        *(("POST", f"secure/{message}") for message in ("keys", "shares", "update", "unmask", "leave")),
    ]
)


class AccessCheck:
    def __init__(self, config: Config) -> None:
        self._config = config
        # Digests are compared, so that not even the key's length shows in the time taken.
        self._key = config.api_key and hashlib.sha256(config.api_key.encode()).digest()

    def admit(self, path: str, headers: dict[bytes, bytes]) -> str | None:
        """Refuses the caller, or returns the token that is still to be verified, if one was given."""
        if not self._key:
            self._refuse_web_pages(headers)
            if b"authorization" not in headers:
                return None
        scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
        secret = secret.strip() if scheme.lower() == b"bearer" else b""
        if self._key and hmac.compare_digest(hashlib.sha256(secret).digest(), self._key):
            return None
        if path in _PUBLIC or path.startswith("/static/"):
            return None
        if secret.startswith(tokens.PREFIX.encode()):
            return secret.decode("latin-1")
        if not self._key:
            return None
        raise Unauthorized(
            f"{'the key is wrong' if secret else 'this server needs its key or a token'}; "
            "send it as `Authorization: Bearer KEY`, or set GRADWIRE_API_KEY for the SDK"
        )

    def _refuse_web_pages(self, headers: dict[bytes, bytes]) -> None:
        """With no key, any page in the user's browser could otherwise reach this port."""
        host = headers.get(b"host", b"localhost")
        origin = headers.get(b"origin")
        if not _is_own(host, self._config.host):
            raise Forbidden(
                f"Host is {quoted(host.decode('latin-1'))}, and with no key only loopback names are served; "
                "use localhost, or set GRADWIRE_API_KEY on the server"
            )
        if origin is None:
            # An image or a script that a page embeds is fetched with no Origin.
            site = headers.get(b"sec-fetch-site")
            if site in (b"cross-site", b"same-site") and headers.get(b"sec-fetch-dest") != b"document":
                raise Forbidden("another site's page may not embed this server's replies")
        elif (
            origin.partition(b"://")[2] != host and origin.decode("latin-1") not in self._config.cors_origins
        ):
            raise Forbidden(
                f"Origin {quoted(origin.decode('latin-1'))} may not call this server; "
                "allow it with --cors-origin"
            )


@lru_cache(64)
def _is_own(host: bytes, bound: str) -> bool:
    try:
        name = (urlsplit(f"//{host.decode()}").hostname or "").removesuffix(".")
        named = name in ("localhost", bound.lower()) or name.endswith(".localhost")
        return named or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


async def admit_participant(request: HttpRequest, token: str) -> None:
    participant = await tokens.verify(request.fleet, token)
    name, _, rest = request.scope["path"].removeprefix(_SESSIONS).partition("/")
    if (request.method, rest) not in _FOR_PARTICIPANTS or unquote(name) != participant.session:
        raise Forbidden(
            f"this token is good only for session {quoted(participant.session)}: for its status and "
            f"parameters, and for contributing to it as {quoted(participant.client)}"
        )
    request.token = token
    request.participant = participant
    request.hold.owner = participant


async def confirm(request: HttpRequest) -> None:
    """Verifies the token again: it may have been revoked during an upload or a wait."""
    if request.token:
        await tokens.verify(request.fleet, request.token)
