"""Runs plans: the only part of the SDK, but for its pools, that has a blocking and an asyncio form."""

import functools
import os
import ssl
import time
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Concatenate, Protocol, TypedDict

import httpx

from gradwire import _lazy
from gradwire._files import FilePath
from gradwire._header import MEDIA_TYPE
from gradwire._plans import Plan, Server
from gradwire._transport import through_httpx
from gradwire._transport.address import Certificates, proxy_for, url_of
from gradwire._transport.messages import Received, Request
from gradwire._transport.pool import BlockingPool
from gradwire.errors import Error, Invalid


class Options(TypedDict, total=False):
    api_key: str | None
    timeout_s: float
    retry_s: float
    ca_file: FilePath | None
    cert_file: FilePath | None
    key_file: FilePath | None


class Connection:
    """The address, credentials and route of a client."""

    def __init__(
        self,
        url: str | None,
        api_key: str | None = None,
        timeout_s: float = 120.0,
        retry_s: float = 60.0,
        ca_file: FilePath | None = None,
        cert_file: FilePath | None = None,
        key_file: FilePath | None = None,
    ) -> None:
        self._url = url_of(url)
        self._proxy = proxy_for(self._url)
        self._is_direct = not self._proxy
        self.server = Server(str(self._url).rstrip("/"), timeout_s, retry_s, _headers(self._url, api_key))
        self._certificates = Certificates(
            ca_file or os.environ.get("GRADWIRE_CA_FILE"),
            cert_file or os.environ.get("GRADWIRE_CERT_FILE"),
            key_file or os.environ.get("GRADWIRE_KEY_FILE") or None,
        )
        self._tls = functools.cache(self._certificates.context) if self._url.scheme == "https" else None
        if self._tls and not self._certificates.cert_file:
            self.server.hint += " If it has --tls-client-ca, give this client a cert_file."

    def try_once(self, plan_for: Callable[[Server], Plan[None]], process_id: int) -> None:
        """For a finalizer, which may run in any thread: one brief attempt, on a connection of its own."""
        if os.getpid() != process_id:  # A forked child has only a copy of the object.
            return
        with closing(Blocking(self.server.url, **vars(self._certificates))) as own, suppress(Error):
            own.run(plan_for(replace(self.server, timeout_s=2.0, retry_s=0.0)))

    def _httpx_options(self) -> dict[str, Any]:
        # httpx wants a context even for http://. An empty one spares it reading every trusted certificate.
        context = self._tls() if self._tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        return {"verify": context, "proxy": self._proxy, "limits": httpx.Limits(max_connections=None)}


def _headers(url: httpx.URL, api_key: str | None) -> list[tuple[str, str]]:
    headers = [("Host", url.netloc.decode()), ("Accept", MEDIA_TYPE), ("Accept-Encoding", "identity")]
    if key := (api_key or os.environ.get("GRADWIRE_API_KEY", "")).strip():
        if not (key.isascii() and key.isprintable()):
            raise Invalid("an API key is printable ASCII")
        headers.append(("Authorization", f"Bearer {key}"))
    return headers


class Blocking(Connection):
    def __init__(self, url: str | None, **options: Any) -> None:
        super().__init__(url, **options)
        self._pool = BlockingPool(self._url, self._tls)

    @functools.cached_property
    def _httpx(self) -> httpx.HTTPTransport:
        return httpx.HTTPTransport(**self._httpx_options())

    def run[T](self, plan: Plan[T]) -> T:
        outcome = None
        with closing(plan):
            while True:
                try:
                    action = plan.send(outcome)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                outcome = self._perform(action)

    def _perform(self, action: Request | float) -> Received | httpx.RequestError | None:
        if not isinstance(action, Request):
            time.sleep(action)
            return None
        try:
            if self._is_direct and not action.sink:
                return self._pool.send(action)
            return through_httpx.send(self._httpx, action)
        except httpx.RequestError as error:
            return error

    def close(self) -> None:
        self._pool.close()
        if transport := vars(self).pop("_httpx", None):
            transport.close()


class Awaiting(Connection):
    def __init__(self, url: str | None, **options: Any) -> None:
        super().__init__(url, **options)
        self._pool = _lazy.async_pool.AsyncPool(self._url, self._tls)

    @functools.cached_property
    def _httpx(self) -> httpx.AsyncHTTPTransport:
        return httpx.AsyncHTTPTransport(**self._httpx_options())

    async def run[T](self, plan: Plan[T]) -> T:
        outcome = None
        with closing(plan):
            while True:
                try:
                    action = plan.send(outcome)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                outcome = await self._perform(action)

    async def _perform(self, action: Request | float) -> Received | httpx.RequestError | None:
        if not isinstance(action, Request):
            await _lazy.asyncio.sleep(action)
            return None
        try:
            if self._is_direct and not action.sink:
                return await self._pool.send(action)
            return await through_httpx.send_async(self._httpx, action)
        except httpx.RequestError as error:
            return error

    async def close(self) -> None:
        self._pool.close()
        if transport := vars(self).pop("_httpx", None):
            await transport.aclose()


class _HasBlocking(Protocol):
    _io: Blocking


class _HasAwaiting(Protocol):
    _io: Awaiting


def blocking[**P, T](
    plan: Callable[Concatenate[Any, P], Plan[T]],
) -> Callable[Concatenate[_HasBlocking, P], T]:
    """The method that runs `plan`, with its signature and docstring."""

    @functools.wraps(plan)
    def method(self: _HasBlocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._io.run(plan(self, *args, **kwargs))

    return method


def awaiting[**P, T](
    plan: Callable[Concatenate[Any, P], Plan[T]],
) -> Callable[Concatenate[_HasAwaiting, P], Coroutine[Any, Any, T]]:
    """The coroutine method that runs `plan`, with its signature and docstring."""

    @functools.wraps(plan)
    async def method(self: _HasAwaiting, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._io.run(plan(self, *args, **kwargs))

    return method
