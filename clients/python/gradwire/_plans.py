"""A call as a generator that yields its I/O, so that `Client` and `AsyncClient` share all the rest."""

import logging
import random
import time
from collections.abc import Generator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, BinaryIO
from urllib.parse import urlencode

import httpx

from gradwire import keys
from gradwire._bodies import Body
from gradwire._header import MEDIA_TYPE
from gradwire._transport.messages import Progress, Received, Request
from gradwire.errors import Error, Forbidden, Invalid, TooLarge, Unauthorized, Unavailable

_log = logging.getLogger("gradwire")

_FIRST_CONTACT_S = 5.0
_FIRST_NOTICE_S = 2.0
_NOTICE_EVERY_S = 60.0
_TRY_AGAIN = (408, 429, 502, 503, 504)
_OF_GATEWAYS = {401: Unauthorized, 403: Forbidden, 413: TooLarge}
_url = lru_cache(1024)(httpx.URL)


# A plan yields a request to make or seconds to sleep, and is resumed with the reply or the transport's error.
type Plan[T] = Generator[Request | float, Received | httpx.RequestError | None, T]


@dataclass
class Server:
    """Where the service is, and how patient to be with it."""

    url: str
    timeout_s: float
    retry_s: float
    headers: list[tuple[str, str]] = field(repr=False)
    hint: str = "is `gradwire serve` running there?"  # For a server that has never answered.
    reached: bool = False
    gone: bool = False  # Nothing will answer there again, so no call waits.

    def call(
        self,
        method: str,
        path: str,
        body: Body | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        key: str | None = None,
        minimal: bool = False,
        wait_s: float = 0.0,
        sink: BinaryIO | None = None,
        progress: Progress | None = None,
        outage_s: float | None = None,
    ) -> Plan[Received]:
        """Makes one request, again and again under the same key until it gets a definite answer.

        With `outage_s` it tries for that long rather than `retry_s`, and logs that it is waiting.
        """
        url = f"{self.url}/v1{path}"
        if query:
            url += _query_string(query)
        headers = [*self.headers]
        if body:
            headers += [("Content-Type", MEDIA_TYPE), ("Content-Length", str(body.size))]
        if minimal:
            headers.append(("Prefer", "return=minimal"))
        if key is not None and not (key and key.isascii() and key.isprintable()):
            raise Invalid("an idempotency key is one or more printable ASCII characters")
        with keys.borrow() if key is None else nullcontext((key, 0)) as (key, sequence):
            if method != "GET":
                headers += [("Idempotency-Key", key), ("Idempotency-Sequence", str(sequence))]
            parts = body.parts if body else ()
            request = Request(method, _url(url), headers, parts, self.timeout_s + wait_s, sink, progress)
            return (yield from self._send_with_retries(request, outage_s))

    def _patience_s(self, outage_s: float | None) -> float:
        if self.gone:
            return 0.0
        usual_s = self.retry_s if self.reached else min(self.retry_s, _FIRST_CONTACT_S)
        return usual_s if outage_s is None else max(usual_s, outage_s)

    def _send_with_retries(self, request: Request, outage_s: float | None) -> Plan[Received]:
        failing_since = None
        pause_s = 0.02
        next_notice_s = _FIRST_NOTICE_S
        while True:
            outcome = yield request
            asked_s = 0.0
            if isinstance(outcome, Received):
                self.reached = True
                if outcome.status < 300:
                    return outcome
                error = self._refusal(outcome)
                if outcome.status not in _TRY_AGAIN:
                    raise error
                asked = outcome.header(b"retry-after")
                asked_s = float(asked) if asked.isdecimal() else 0.0
            else:
                hint = "" if self.reached else f"; {self.hint}"
                error = Unavailable(f"no answer from {self.url} ({outcome}){hint}")
            failing_since = failing_since or time.monotonic()
            failing_s = time.monotonic() - failing_since
            sleep_s = asked_s + pause_s * random.uniform(0.5, 1)
            if failing_s + sleep_s > self._patience_s(outage_s):
                raise error
            if outage_s is not None and failing_s >= next_notice_s:
                _log.warning("gradwire is waiting for the server, after %.0f s: %s", failing_s, error.detail)
                next_notice_s += _NOTICE_EVERY_S
            yield sleep_s
            pause_s = min(2 * pause_s, 1.0)

    def _refusal(self, received: Received) -> Error:
        if received.media_type == "application/problem+json":
            with suppress(Error, KeyError, AttributeError, TypeError):  # A gateway has problems of its own.
                return Error.from_problem(received.json())
        # A gateway's 404 or 409 says nothing about a session, so those stay plain errors.
        kind = Unavailable if received.status in _TRY_AGAIN else _OF_GATEWAYS.get(received.status, Error)
        return kind(
            f"{self.url} answered {received.status}, and not as gradwire would: {received.excerpt()!r}"
        )


def _query_string(query: Mapping[str, Any]) -> str:
    """None and False are left out."""
    given = {
        name: "true" if value is True else value
        for name, value in query.items()
        if value is not None and value is not False
    }
    return f"?{urlencode(given)}" if given else ""
