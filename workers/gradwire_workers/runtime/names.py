"""What a session may be called."""

from gradwire.errors import Invalid
from gradwire_workers.runtime.schema import quoted

LONGEST = 200


def check(name: str) -> str:
    if not 0 < len(name) <= LONGEST:
        raise Invalid(f"a session's name has 1 to {LONGEST} characters, and {quoted(name)} has {len(name)}")
    if name in (".", "..") or any(
        c < " " or "\x7f" <= c <= "\x9f" or "\ud800" <= c <= "\udfff" for c in name
    ):
        raise Invalid(f"{quoted(name)} cannot name a session: it is only dots, or holds a control character")
    return name
