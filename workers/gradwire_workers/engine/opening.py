"""What a request to a sampled session may have to write: its draw from tokens, and its clock's start."""

import time

from gradwire_workers.commands.federated import sampling
from gradwire_workers.commands.messages import Command
from gradwire_workers.commands.verbs import VERBS
from gradwire_workers.redis.link import Link
from gradwire_workers.session.state import Session
from gradwire_workers.store import tokens


def _looks_for_round(session: Session, command: Command) -> bool:
    """A site that has finished must not start a round that nobody wants."""
    if command.verb == "status":
        last = command.fields.get("until_version")
        return last is None or session.version < last
    return VERBS[command.verb].of_site and command.verb != "evaluate"


def _starts_clock(session: Session, command: Command) -> bool:
    client = command.client or command.fields.get("client")
    return client is not None and sampling.is_opened_by(session, client)


def may_write(session: Session, command: Command) -> bool:
    if not _looks_for_round(session, command):
        return False
    return bool(sampling.count_to_draw(session)) or _starts_clock(session, command)


async def write_for(link: Link, session: Session, command: Command) -> Command | None:
    if not may_write(session, command):
        return None
    if _starts_clock(session, command):
        return Command("open", command.session)
    now = time.time()
    grants = await tokens.every(link, command.session) or {}
    clients = sorted({grant.client for grant in grants.values() if grant.is_live(now)})
    if len(clients) < sampling.count_to_draw(session):
        return None
    return Command("draw", command.session, fields={"clients": clients})
