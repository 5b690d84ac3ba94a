"""How one service process is set up."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gradwire.errors import Invalid
from gradwire_service.limits import Limits
from gradwire_workers.contract import TensorLimits
from gradwire_workers.runtime import machine
from gradwire_workers.runtime.schema import quoted


@dataclass(frozen=True)
class Config:
    host: str = "127.0.0.1"
    port: int = 8750
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None
    limits: Limits = field(default_factory=Limits)
    tls_client_ca: Path | None = None

    def check(self) -> None:
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise Invalid("the API key must be printable ASCII, since it travels in a header")
        if self.tls_key and not self.tls_cert:
            raise Invalid("--tls-key needs --tls-cert")
        if self.tls_client_ca and not self.tls_cert:
            raise Invalid("--tls-client-ca needs --tls-cert")
        for origin in self.cors_origins:
            if origin == "*" and not self.api_key:
                raise Invalid(
                    "--cors-origin '*' would let any web page drive the server; set GRADWIRE_API_KEY"
                )
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
                raise Invalid(f"--cors-origin looks like https://example.org:8443, unlike {quoted(origin)}")

    @cached_property
    def in_flight_bytes(self) -> int:
        given = self.limits.in_flight_bytes
        return machine.memory_bytes() // 3 if given is None else given

    @cached_property
    def body_bytes(self) -> int:
        given = self.limits.body_bytes
        return min(16 << 30, machine.memory_bytes() // 4) if given is None else given

    @cached_property
    def tensor_limits(self) -> TensorLimits:
        return TensorLimits(*(getattr(self.limits, name) for name in TensorLimits.__struct_fields__))
