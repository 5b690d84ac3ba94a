"""What Redis keeps of a session beside its log: receipts, history, tokens, events and scores."""

import msgspec

from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.replies import pairs
from gradwire_workers.store import events, scores


class Rows(msgspec.Struct):
    """What a backup carries. A row is as Redis holds it: a field and its value, or a score and its member."""

    receipts: list[tuple[bytes, bytes]] = []
    history: list[tuple[bytes, bytes]] = []
    tokens: list[tuple[bytes, bytes]] = []
    revoked: list[tuple[bytes, bytes]] = []
    events: dict[str, list[tuple[bytes, bytes]]] = {}  # by trail
    scores: list[tuple[bytes, bytes]] = []  # each with its kind first

    def flat(self) -> list[bytes | int]:
        """As a script's arguments: for each kind of row, their number and then the rows."""
        arguments: list[bytes | int] = []
        trails = [self.events.get(trail, []) for trail in events.MOST]
        for rows in (self.receipts, self.history, self.revoked, self.tokens, *trails, self.scores):
            arguments.append(len(rows))
            arguments += [part for row in rows for part in row]
        return arguments


async def read(link: Link, name: str) -> Rows:
    prefix = keys.session(name)
    receipts, history, tokens, revoked, *trails = await link.transfer(
        prefix,
        (b"HGETALL", prefix + keys.RECEIPTS),
        (b"ZRANGE", prefix + keys.HISTORY, 0, -1, b"WITHSCORES"),
        (b"HGETALL", prefix + keys.TOKENS),
        (b"ZRANGE", prefix + keys.REVOKED, 0, -1, b"WITHSCORES"),
        *((b"ZRANGE", prefix + keys.EVENTS + trail, 0, -1, b"WITHSCORES") for trail in events.MOST),
    )
    found = Rows(pairs(receipts), _scored(history), pairs(tokens), _scored(revoked))
    found.events = dict(zip(events.MOST, map(_scored, trails), strict=True))
    for kind in scores.KINDS:
        (rows,) = await link.transfer(prefix, (b"ZRANGE", prefix + keys.SCORES + kind, 0, -1))
        found.scores += [(kind.encode(), row) for row in rows]
    return found


def _scored(flat: list[bytes]) -> list[tuple[bytes, bytes]]:
    return [(score, member) for member, score in pairs(flat)]
