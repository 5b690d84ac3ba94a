"""The one exception tree of the SDK, the service and the workers."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, ClassVar


class Error(Exception):
    """A refusal or failure. `detail` is for people; `code` and `extra` are for programs."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal"
    _by_code: ClassVar[dict[str, type[Error]]] = {}

    def __init__(self, detail: str, **extra: Any) -> None:
        super().__init__(detail)
        self.detail = detail
        self.extra = extra

    def __init_subclass__(cls) -> None:
        Error._by_code.setdefault(cls.code, cls)

    def to_problem(self) -> dict[str, Any]:
        """The error as an RFC 9457 problem."""
        return {
            "type": f"urn:gradwire:problem:{self.code}",
            "title": HTTPStatus(self.status).phrase,
            "status": self.status,
            "code": self.code,
            "detail": self.detail,
            **self.extra,
        }

    @staticmethod
    def from_problem(problem: Mapping[str, Any]) -> Error:
        extra = {k: v for k, v in problem.items() if k not in ("type", "title", "status", "code", "detail")}
        return Error._by_code.get(problem["code"], Error)(problem["detail"], **extra)


class Unreadable(Error):
    """The body is not the JSON or safetensors that it claims to be."""

    status = 400
    code = "unreadable"


class Unauthorized(Error):
    status = 401
    code = "unauthorized"


class Forbidden(Error):
    status = 403
    code = "forbidden"


class NotFound(Error):
    status = 404
    code = "not_found"


class MethodNotAllowed(Error):
    status = 405
    code = "method_not_allowed"


class TooSlow(Error):
    """The body did not arrive in time."""

    status = 408
    code = "too_slow"


class Conflict(Error):
    """The request does not fit the session as it is now."""

    status = 409
    code = "conflict"


class AlreadyExists(Conflict):
    code = "already_exists"


class Stale(Conflict):
    """`base_version` is too far behind."""

    code = "stale"

    @property
    def version(self) -> int:
        """The session's current version."""
        return int(self.extra["version"])


class Rewound(Stale):
    """This write was applied once, and a rewind has since undone it."""

    code = "rewound"


class AlreadyContributed(Conflict):
    code = "already_contributed"


class NotInCohort(Conflict):
    code = "not_in_cohort"


class BudgetSpent(Conflict):
    """One more round would take ε past `privacy.max_epsilon`."""

    code = "budget_spent"


class MissingPlugin(Conflict):
    """The session was made with a plug-in, or a version of one, that the worker lacks."""

    code = "missing_plugin"


class Gone(Error):
    """Nothing keeps this version. `extra["nearest"]` lists the kept ones on either side."""

    status = 410
    code = "gone"


class TooLarge(Error):
    status = 413
    code = "too_large"


class UnsupportedMediaType(Error):
    status = 415
    code = "unsupported_media_type"


class Invalid(Error):
    """The request was read, and a field or tensor in it is wrong."""

    status = 422
    code = "invalid"


class NotFinite(Invalid):
    """A tensor holds NaN or Inf, or the write would make one."""

    code = "not_finite"


class KeyReused(Invalid):
    """The idempotency key was first used with another request."""

    code = "key_reused"


class Overloaded(Error):
    status = 429
    code = "overloaded"


class Damaged(Error):
    """Stored data is missing or fails its checksum."""

    status = 500
    code = "damaged"


class Unavailable(Error):
    """No answer for now. A write may or may not have applied: repeat it under the same key."""

    status = 503
    code = "unavailable"


class NoRoom(Error):
    status = 507
    code = "no_room"
