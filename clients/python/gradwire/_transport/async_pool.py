"""Direct connections for asyncio, with or without TLS."""

import asyncio
import socket
import ssl
from contextlib import suppress

from gradwire._transport.exchange import FAILURES, Exchange
from gradwire._transport.messages import Received, Request
from gradwire._transport.pool import Pool

_CIPHERTEXT_BYTES = 1 << 17  # Several records a system call, and few enough to stay in the cache.


class _Link:
    def __init__(self, opened: socket.socket) -> None:
        opened.setblocking(False)
        self._socket = opened

    async def shake_hands(self) -> None:
        """Only TLS has a handshake."""

    async def send(self, piece: memoryview | bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, piece)

    async def receive_into(self, space: memoryview) -> int:
        """The number of bytes, which is 0 once the server has closed the connection."""
        return await asyncio.get_running_loop().sock_recv_into(self._socket, space)

    def close(self) -> None:
        self._socket.close()


class _TlsLink(_Link):
    """It encrypts in memory, because an event loop's socket calls refuse an `SSLSocket`."""

    def __init__(self, context: ssl.SSLContext, host: str, opened: socket.socket) -> None:
        super().__init__(opened)
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._ciphertext = memoryview(bytearray(_CIPHERTEXT_BYTES))

    async def shake_hands(self) -> None:
        """Its last message goes out with the first request."""
        while True:
            with suppress(ssl.SSLWantReadError):
                return self._tls.do_handshake()
            await super().send(self._outgoing.read())
            if not await self._receive_ciphertext():
                raise ConnectionResetError("the server closed the connection during the TLS handshake")

    async def send(self, piece: memoryview | bytes) -> None:
        plain = memoryview(piece)
        while plain:
            written = self._tls.write(plain[:_CIPHERTEXT_BYTES])
            plain = plain[written:]
            await super().send(self._outgoing.read())

    async def receive_into(self, space: memoryview) -> int:
        while True:
            try:
                return self._tls.read(len(space), space)  # type: ignore[return-value]
            except ssl.SSLWantReadError:
                if not await self._receive_ciphertext():
                    return 0

    async def _receive_ciphertext(self) -> int:
        count = await super().receive_into(self._ciphertext)
        return self._incoming.write(self._ciphertext[:count])


class AsyncPool(Pool[_Link]):
    async def send(self, request: Request) -> Received:
        exchange = Exchange(request)
        try:
            link = self._reuse() or await self._connect(request.timeout_s)
            try:
                await _converse(link, exchange, request.timeout_s)
            finally:
                self._give_back(link, exchange)
        except FAILURES as error:
            raise self._failure(error) from error
        return exchange.result()

    async def _connect(self, timeout_s: float) -> _Link:
        link = await asyncio.to_thread(self._open_link, timeout_s)
        try:
            async with asyncio.timeout(timeout_s):
                await link.shake_hands()
        except BaseException:
            link.close()
            raise
        return link

    def _open_link(self, timeout_s: float) -> _Link:
        """It blocks, to look the host up and to read the certificates."""
        if self._tls is None:
            return _Link(self._open_socket(timeout_s))
        return _TlsLink(self._tls(), self._host, self._open_socket(timeout_s))


async def _converse(link: _Link, exchange: Exchange, timeout_s: float) -> None:
    async with asyncio.timeout(timeout_s) as limit:
        with suppress(ConnectionError):  # The server may have refused the body early, and said why.
            for piece in exchange.outgoing():
                await link.send(piece)
                _extend(limit, timeout_s)
        while not exchange.done:
            exchange.received(await link.receive_into(exchange.space()))
            _extend(limit, timeout_s)


def _extend(limit: asyncio.Timeout, timeout_s: float) -> None:
    """Moving a timer is slow, so it moves in strides."""
    end = asyncio.get_running_loop().time() + timeout_s
    if end - (limit.when() or end) > timeout_s / 20:
        limit.reschedule(end)
