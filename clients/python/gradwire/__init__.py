"""The SDK of gradwire: durable optimizer sessions over HTTP."""

from importlib import import_module
from typing import TYPE_CHECKING

from gradwire.errors import (
    AlreadyContributed,
    AlreadyExists,
    BudgetSpent,
    Conflict,
    Damaged,
    Error,
    Forbidden,
    Gone,
    Invalid,
    KeyReused,
    MethodNotAllowed,
    MissingPlugin,
    NoRoom,
    NotFinite,
    NotFound,
    NotInCohort,
    Overloaded,
    Rewound,
    Stale,
    TooLarge,
    TooSlow,
    Unauthorized,
    Unavailable,
    Unreadable,
    UnsupportedMediaType,
)

if TYPE_CHECKING:
    from gradwire._local import LocalClient, local
    from gradwire.client import AsyncClient, AsyncRound, AsyncSession, Client, Round, Session
    from gradwire.parameters import Label, Parameters
else:
    # These load on first use, so that `gradwire --help` does not wait for NumPy and ml_dtypes.
    def __getattr__(name):
        if name in __all__:
            for module in ("parameters", "client", "_local"):
                if found := getattr(import_module(f"gradwire.{module}"), name, None):
                    return globals().setdefault(name, found)
        raise AttributeError(f"module 'gradwire' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "AlreadyContributed",
    "AlreadyExists",
    "AsyncClient",
    "AsyncRound",
    "AsyncSession",
    "BudgetSpent",
    "Client",
    "Conflict",
    "Damaged",
    "Error",
    "Forbidden",
    "Gone",
    "Invalid",
    "KeyReused",
    "Label",
    "LocalClient",
    "MethodNotAllowed",
    "MissingPlugin",
    "NoRoom",
    "NotFinite",
    "NotFound",
    "NotInCohort",
    "Overloaded",
    "Parameters",
    "Rewound",
    "Round",
    "Session",
    "Stale",
    "TooLarge",
    "TooSlow",
    "Unauthorized",
    "Unavailable",
    "Unreadable",
    "UnsupportedMediaType",
    "local",
]
