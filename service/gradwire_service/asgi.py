"""The service under any ASGI server, as in `hypercorn gradwire_service.asgi:app`, or in a test."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.types import ASGIApp, Receive, Scope, Send

from gradwire.errors import Invalid
from gradwire_service import cli
from gradwire_service.app import build
from gradwire_service.config import Config
from gradwire_service.http.context import Context
from gradwire_workers.fleet import Fleet, Options

__all__ = ["Config", "Options", "app", "open_app"]


@asynccontextmanager
async def open_app(config: Config, options: Options) -> AsyncIterator[ASGIApp]:
    """The app, connected to the Redis that `options` name."""
    if config.tls_client_ca:
        raise Invalid("only `gradwire serve` can require client certificates; set that up in your own server")
    config.check()
    async with Fleet.open(options) as fleet:
        yield build(Context(config, fleet))


class _FromEnvironment:
    """Opens the app when its server starts, with the settings in the `GRADWIRE_*` variables."""

    _app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._app(scope, receive, send)
        elif scope["type"] == "lifespan":
            await self._live(receive, send)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        async with AsyncExitStack() as stack:
            try:
                self._app = await stack.enter_async_context(open_app(*_settings()))
            except Exception as error:  # A server would take an exception to mean that it needs no lifespan.
                await send({"type": "lifespan.startup.failed", "message": f"gradwire: {error}"})
                return
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})


def _settings() -> tuple[Config, Options]:
    # The key is required, since the app cannot know whether its server listens only on loopback.
    for name in ("GRADWIRE_API_KEY", "GRADWIRE_REDIS_URL"):
        if not os.environ.get(name, "").strip():
            raise Invalid(f"set {name} to run the app under your own server")
    return cli.settings_from_environment()


app = _FromEnvironment()
