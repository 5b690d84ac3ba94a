"""A call as a generator that yields its I/O, so that `Client` and `AsyncClient` share all the rest."""

import random
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, BinaryIO, TypeAlias, TypeVar
from urllib.parse import urlencode

import httpx
import numpy as np

from gradwire import codec, keys
from gradwire._transport import Received, Request
from gradwire.dtypes import Tensor
from gradwire.errors import Error, Invalid, Unavailable

T = TypeVar("T")
Progress: TypeAlias = Callable[[int, int], None]

_FIRST_CONTACT_S = 5.0
_TRY_AGAIN = (408, 429, 502, 503, 504)
_url = lru_cache(1024)(httpx.URL)


@dataclass(slots=True)
class Send:
    """A request to make. With a `sink`, a successful reply's body is written there as it arrives."""

    request: Request
    sink: BinaryIO | None = None
    progress: Progress | None = None


# A plan yields a request to make or seconds to sleep, and is resumed with the reply or the transport's error.
Plan: TypeAlias = Generator[Send | float, Received | httpx.TransportError | None, T]


@dataclass(slots=True)
class Body:
    parts: Iterable[memoryview | bytes]
    size: int

    @classmethod
    def of(cls, fields: Mapping[str, Any], tensors: Mapping[str, Tensor] | None = None) -> "Body":
        parts = codec.encode(_plain(fields, "") if fields else fields, tensors or {})
        return cls(parts, sum(map(len, parts)))


def _plain(value: Any, where: str) -> Any:
    """Settings as JSON can hold them. An encoder would turn NaN into null, which means something else."""
    if isinstance(value, Mapping):
        return {key: _plain(item, f"{where}.{key}" if where else key) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item, where) for item in value]
    if hasattr(value, "tolist"):  # a NumPy, torch or JAX scalar, such as a loss
        return _plain(value.tolist(), where)
    if isinstance(value, float) and not np.isfinite(value):
        raise Invalid(f"{where} is {value}; it must be finite")
    if value is None or isinstance(value, str | int | float):
        return value
    raise Invalid(f"{where} is a {type(value).__name__}, which JSON cannot hold")


@dataclass
class Server:
    """Where the service is, and how patient to be with it."""

    url: str
    timeout_s: float
    retry_s: float
    headers: list[tuple[str, str]] = field(repr=False)
    reached: bool = False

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
    ) -> Plan[Received]:
        """Makes one request, again and again under the same key until it gets a definite answer."""
        url = f"{self.url}/v1{path}"
        if query and (given := {name: value for name, value in query.items() if value is not None}):
            url += f"?{urlencode(given)}"
        headers = [*self.headers]
        if body:
            headers += [("Content-Type", codec.MEDIA_TYPE), ("Content-Length", str(body.size))]
        if minimal:
            headers.append(("Prefer", "return=minimal"))
        if key is not None and not (key and key.isascii() and key.isprintable()):
            raise Invalid("an idempotency key is one or more printable ASCII characters")
        with keys.borrow() if key is None else nullcontext((key, 0)) as (key, sequence):
            if method != "GET":
                headers += [("Idempotency-Key", key), ("Idempotency-Sequence", str(sequence))]
            request = Request(method, _url(url), headers, body.parts if body else (), self.timeout_s + wait_s)
            return (yield from self._persist(Send(request, sink, progress)))

    def _persist(self, send: Send) -> Plan[Received]:
        failing_since, pause_s = None, 0.02
        while True:
            outcome = yield send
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
                hint = "" if self.reached else "; is `gradwire serve` running there?"
                error = Unavailable(f"no answer from {self.url} ({outcome}){hint}")
            failing_since = failing_since or time.monotonic()
            patience_s = self.retry_s if self.reached else min(self.retry_s, _FIRST_CONTACT_S)
            sleep_s = asked_s + pause_s * random.uniform(0.5, 1)
            if time.monotonic() + sleep_s - failing_since > patience_s:
                raise error
            yield sleep_s
            pause_s = min(2 * pause_s, 1.0)

    def _refusal(self, received: Received) -> Error:
        if received.header(b"content-type") == "application/problem+json":
            return Error.from_problem(received.json())
        kind = Unavailable if received.status in _TRY_AGAIN else Error
        text = received.body[:200].tobytes().decode(errors="replace")
        return kind(f"{self.url} answered {received.status}, and not as gradwire would: {text!r}")
