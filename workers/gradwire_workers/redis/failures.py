"""What each of Redis's errors means: try again, or tell the caller."""

from redis import exceptions as errors

from gradwire.errors import Damaged, Error

ANY = (errors.RedisError, OSError)

# Refusals that end by themselves: in a failover, a slot's migration, a slow script or a failed disk write.
_PASSING = (
    errors.ReadOnlyError,
    errors.NoScriptError,
    errors.OutOfMemoryError,
    errors.ExecAbortError,
    errors.AskError,
    errors.TryAgainError,
    errors.ClusterDownError,
)
# The same, for those that redis-py has no class for.
_PASSING_WORDS = (
    "BUSY",
    "MISCONF",
    "NOREPLICAS",
    "UNBLOCKED",
    "WAIT cannot be used with replica",
    "non local key",
    "cluster is down",
)


def permanent(error: Exception, where: str) -> Error | None:
    """The error for the caller, if sending the same call again would only meet this one again."""
    text = str(error)[:200]
    if isinstance(error, errors.AuthenticationError):
        return Error(f"Redis at {where} no longer takes this server's user and password")
    if not isinstance(error, errors.ResponseError) or isinstance(error, _PASSING):
        return None
    if any(words in text for words in _PASSING_WORDS):
        return None
    if "WRONGTYPE" in text:
        return Damaged(f"a key of gradwire's in Redis at {where} was overwritten with another type")
    return Error(f"Redis at {where} refused a command: {text}")
