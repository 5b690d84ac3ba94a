"""Runs plans: the only part of the SDK that exists in a blocking and an asyncio form."""

import asyncio
import functools
import os
import ssl
import time
import urllib.request
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, Concatenate, Protocol, TypedDict

import httpx
import numpy as np

from gradwire import buffers, codec
from gradwire._plans import Plan, Send, Server
from gradwire._transport import Pool, Received
from gradwire.errors import Error, Invalid

_File = str | os.PathLike[str]

DEFAULT_URL = "http://127.0.0.1:8750"


class Options(TypedDict, total=False):
    api_key: str | None
    timeout_s: float
    retry_s: float
    ca_file: _File | None
    cert_file: _File | None
    key_file: _File | None


def _tls_of(ca_file: _File | None, cert_file: _File | None, key_file: _File | None) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=ca_file) if ca_file else httpx.create_ssl_context()
    if cert_file:
        try:
            tls.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            raise Invalid(
                f"cannot load cert_file {cert_file} with key_file {key_file or cert_file}: {error.strerror}; "
                "they must be a PEM certificate and its key, with no passphrase"
            ) from None
    return tls


class Connection:
    """The address, credentials and route of a client."""

    def __init__(
        self,
        url: str | None,
        api_key: str | None = None,
        timeout_s: float = 120.0,
        retry_s: float = 60.0,
        ca_file: _File | None = None,
        cert_file: _File | None = None,
        key_file: _File | None = None,
    ) -> None:
        text = (url or os.environ.get("GRADWIRE_URL") or DEFAULT_URL).strip()
        try:
            self._url = httpx.URL(text if "://" in text else f"http://{text}")
        except httpx.InvalidURL as error:
            raise Invalid(f"the server's address cannot be read: {error}") from None
        if self._url.scheme not in ("http", "https") or not self._url.host or self._url.userinfo:
            raise Invalid(f"the server's address looks like {DEFAULT_URL}; a key goes in `api_key`")
        headers = [
            ("Host", self._url.netloc.decode()),
            ("Accept", codec.MEDIA_TYPE),
            ("Accept-Encoding", "identity"),
        ]
        if key := (api_key or os.environ.get("GRADWIRE_API_KEY", "")).strip():
            if not (key.isascii() and key.isprintable()):
                raise Invalid("an API key is printable ASCII")
            headers.append(("Authorization", f"Bearer {key}"))
        self.server = Server(str(self._url).rstrip("/"), timeout_s, retry_s, headers)
        self._ca_file = ca_file or os.environ.get("GRADWIRE_CA_FILE")
        self._cert_file = cert_file or os.environ.get("GRADWIRE_CERT_FILE")
        self._key_file = key_file or os.environ.get("GRADWIRE_KEY_FILE") or None
        if self._key_file and not self._cert_file:
            raise Invalid("key_file needs cert_file")
        if self._url.scheme == "https" and not self._cert_file:
            self.server.hint += " If it has --tls-client-ca, give this client a cert_file."
        local = self._url.host in ("127.0.0.1", "localhost", "::1")
        direct = local or urllib.request.proxy_bypass(self._url.host)
        proxies = {} if direct else urllib.request.getproxies()
        proxy = proxies.get(self._url.scheme) or proxies.get("all")
        self._proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        self._tls = functools.cache(
            functools.partial(_tls_of, self._ca_file, self._cert_file, self._key_file)
        )
        self._pool = Pool(self._url, self._tls)
        self._is_direct = not self._proxy

    def try_once(self, plan_for: Callable[[Server], Plan[None]], process_id: int) -> None:
        """For a finalizer, which may run in any thread: one brief attempt, on a connection of its own."""
        if os.getpid() != process_id:  # A forked child has only a copy of the object.
            return
        options: Options = {
            "ca_file": self._ca_file,
            "cert_file": self._cert_file,
            "key_file": self._key_file,
        }
        with closing(Blocking(self.server.url, **options)) as own, suppress(Error):
            own.run(plan_for(replace(self.server, timeout_s=2.0, retry_s=0.0)))

    def _httpx_options(self) -> dict[str, Any]:
        return {"verify": self._tls(), "proxy": self._proxy, "limits": httpx.Limits(max_connections=None)}


class _Download:
    """Gathers a reply that arrives in pieces, in one buffer or in the request's sink."""

    def __init__(self, send: Send, response: httpx.Response) -> None:
        self._response = response
        self._progress = send.progress
        self._sink = send.sink if response.status_code == 200 else None
        is_coded = "Content-Encoding" in response.headers
        self._size = (
            0 if is_coded or response.status_code == 204 else int(response.headers.get("Content-Length", 0))
        )
        self._filled = 0
        self._body = buffers.allocate(self._size).data if self._size and not self._sink else bytearray()
        if self._sink:
            self._sink.seek(0)
            self._sink.truncate()

    def add(self, piece: bytes) -> None:
        if self._sink:
            self._sink.write(piece)
        else:
            self._body[self._filled : self._filled + len(piece)] = piece
        self._filled += len(piece)
        if self._progress:
            self._progress(self._filled, self._size)

    def result(self) -> Received:
        headers = {name.lower(): value for name, value in self._response.headers.raw}
        return Received(self._response.status_code, headers, np.frombuffer(self._body, np.uint8))


class Blocking(Connection):
    @functools.cached_property
    def _general(self) -> httpx.HTTPTransport:
        return httpx.HTTPTransport(**self._httpx_options())

    def run[T](self, plan: Plan[T]) -> T:
        outcome = None
        with closing(plan):
            while True:
                try:
                    action = plan.send(outcome)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                outcome = self._send(action) if isinstance(action, Send) else time.sleep(action)  # type: ignore[func-returns-value]

    def _send(self, send: Send) -> Received | httpx.RequestError:
        try:
            if self._is_direct and not send.sink:
                return self._pool.send(send.request)
            with closing(self._general.handle_request(send.request.for_httpx())) as response:
                download = _Download(send, response)
                for piece in response.iter_bytes():
                    download.add(piece)
                return download.result()
        except httpx.RequestError as error:
            return error

    def close(self) -> None:
        self._pool.close()
        if transport := self.__dict__.pop("_general", None):
            transport.close()


class Awaiting(Connection):
    @functools.cached_property
    def _general(self) -> httpx.AsyncHTTPTransport:
        return httpx.AsyncHTTPTransport(**self._httpx_options())

    async def run[T](self, plan: Plan[T]) -> T:
        outcome = None
        with closing(plan):
            while True:
                try:
                    action = plan.send(outcome)
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                outcome = await (self._send(action) if isinstance(action, Send) else asyncio.sleep(action))

    async def _send(self, send: Send) -> Received | httpx.RequestError:
        try:
            if self._is_direct and self._url.scheme == "http" and not send.sink:
                return await self._pool.send_async(send.request)
            response = await self._general.handle_async_request(send.request.for_httpx())
            try:
                download = _Download(send, response)
                async for piece in response.aiter_bytes():
                    download.add(piece)
                return download.result()
            finally:
                await response.aclose()
        except httpx.RequestError as error:
            return error

    async def close(self) -> None:
        self._pool.close()
        if transport := self.__dict__.pop("_general", None):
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
