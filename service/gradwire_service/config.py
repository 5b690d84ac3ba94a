"""How one service process is set up."""

from dataclasses import dataclass, field

from gradwire_workers import machine
from gradwire_workers.contract import TensorLimits


@dataclass(frozen=True)
class Limits:
    binary_body_bytes: int = field(default_factory=lambda: min(16 << 30, machine.memory_bytes() // 4))
    json_body_bytes: int = 256 << 20
    tensors: TensorLimits = field(default_factory=TensorLimits)


@dataclass(frozen=True)
class Config:
    host: str = "127.0.0.1"
    port: int = 8750
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
