"""Direct connections to one address, which are kept open between requests."""

import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import httpx

from gradwire._transport.exchange import FAILURES, Exchange
from gradwire._transport.messages import Received, Request

type Tls = Callable[[], ssl.SSLContext]

_IDLE_CONNECTIONS = 256
_CONNECT_S = 10.0


class _Closable(Protocol):
    def close(self) -> None: ...


class Pool[Link: _Closable]:
    """What the blocking and the asyncio pool share. `tls` is None for an http:// address."""

    def __init__(self, url: httpx.URL, tls: Tls | None) -> None:
        self._tls = tls
        self._host = url.raw_host.decode()
        self._port = url.port or (443 if tls else 80)
        self._idle: list[Link] = []
        self._process_id = os.getpid()

    def close(self) -> None:
        idle = self._idle
        self._idle = []
        for link in idle:
            link.close()

    def _reuse(self) -> Link | None:
        if self._process_id != os.getpid():  # After a fork, the parent still uses these.
            self._process_id = os.getpid()
            self.close()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _open_socket(self, timeout_s: float) -> socket.socket:
        opened = socket.create_connection((self._host, self._port), min(timeout_s, _CONNECT_S))
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return opened

    def _failure(self, error: Exception) -> httpx.TransportError:
        self.close()  # The other connections have most likely died too.
        return httpx.TransportError(str(error) or "timed out")

    def _give_back(self, link: Link, exchange: Exchange) -> None:
        if exchange.done and exchange.reusable and len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(link)
        else:
            link.close()


class BlockingPool(Pool[socket.socket]):
    def send(self, request: Request) -> Received:
        exchange = Exchange(request)
        try:
            link = self._reuse() or self._connect(request.timeout_s)
            try:
                _converse(link, exchange, request.timeout_s)
            finally:
                self._give_back(link, exchange)
        except FAILURES as error:
            raise self._failure(error) from error
        return exchange.result()

    def _connect(self, timeout_s: float) -> socket.socket:
        if self._tls is None:
            return self._open_socket(timeout_s)
        return self._tls().wrap_socket(self._open_socket(timeout_s), server_hostname=self._host)


def _converse(link: socket.socket, exchange: Exchange, timeout_s: float) -> None:
    if link.gettimeout() != timeout_s:
        link.settimeout(timeout_s)
    # The server may have refused the body early, and said why.
    with suppress(ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError):
        for piece in exchange.outgoing():
            link.sendall(piece)
    while not exchange.done:
        exchange.received(link.recv_into(exchange.space()))
