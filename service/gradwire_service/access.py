"""Who may call what. It is judged from the headers, before any of the body is read."""

import hmac

from starlette.datastructures import Headers
from starlette.types import Scope

from gradwire.errors import Unauthorized
from gradwire_service.config import Config


def is_public(path: str) -> bool:
    """The health routes and the static pages."""
    return not path.startswith(("/v1", "/metrics"))


async def admit(scope: Scope, config: Config) -> None:
    if config.api_key is None or is_public(scope["path"]):
        return
    scheme, _, secret = Headers(scope=scope).get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(
        secret.strip().encode(), config.api_key.encode()
    ):
        raise Unauthorized(
            "this server needs its key, as `Authorization: Bearer KEY` or GRADWIRE_API_KEY in the SDK"
        )
