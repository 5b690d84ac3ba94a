"""The events that no commit makes: refusals, exports and forks."""

import secrets
from contextlib import suppress
from typing import Any

import xxhash

from gradwire.errors import Error, NoRoom, NotFound, Overloaded, Stale
from gradwire_workers.commands.events import by_owner
from gradwire_workers.commands.messages import Command
from gradwire_workers.redis.link import Link
from gradwire_workers.store import events


async def refused(link: Link, command: Command, client: str | None, error: Error) -> None:
    """Records a site's message that was judged and refused."""
    if error.status >= 500 or isinstance(error, NotFound | Overloaded):
        return
    if isinstance(error, Stale) and command.verb in ("secure_unmask", "secure_leave"):
        return  # A secure round ends without waiting for all of these.
    event = {"type": "refused", "by": "site", "client": client, "request": command.verb}
    with suppress(Error):  # The site is owed its own refusal.
        await _add(link, command, event | {"code": error.code, "detail": error.detail[:500]})


async def exported(link: Link, command: Command) -> None:
    await _add(link, command, by_owner("exported", file=command.verb, exported_version=command.version))


async def forked(link: Link, command: Command, name: str, version: int) -> None:
    await _add(link, command, by_owner("forked", name=name, version=version))


async def _add(link: Link, command: Command, event: dict[str, Any]) -> None:
    request = f"{command.key}\n{command.sequence}" if command.key else secrets.token_hex()
    cause = xxhash.xxh3_64_hexdigest(request.encode())
    with suppress(NoRoom):  # An export is a way out of a full disk.
        await events.add(link, command.session, event, cause, command.session_id)
