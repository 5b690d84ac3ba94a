"""What Redis keeps of a session beside its log: receipts, history and tokens. A backup carries these."""

import msgspec

from gradwire_workers.redis import keys
from gradwire_workers.redis.link import Link


class Rows(msgspec.Struct):
    """Each row is as Redis holds it: a field and its value, or a score and its member."""

    receipts: list[tuple[bytes, bytes]] = []
    history: list[tuple[bytes, bytes]] = []
    tokens: list[tuple[bytes, bytes]] = []
    revoked: list[tuple[bytes, bytes]] = []

    def flat(self) -> list[bytes | int]:
        """As a script's arguments: for each kind of row, their number and then the rows."""
        arguments: list[bytes | int] = []
        for rows in (self.receipts, self.history, self.revoked, self.tokens):
            arguments.append(len(rows))
            arguments += [part for row in rows for part in row]
        return arguments


async def read(link: Link, name: str) -> Rows:
    prefix = keys.session(name)
    receipts, history, tokens, revoked = await link.transfer(
        prefix,
        (b"HGETALL", prefix + keys.RECEIPTS),
        (b"ZRANGE", prefix + keys.HISTORY, 0, -1, b"WITHSCORES"),
        (b"HGETALL", prefix + keys.TOKENS),
        (b"ZRANGE", prefix + keys.REVOKED, 0, -1, b"WITHSCORES"),
    )
    return Rows(_pairs(receipts), _scored(history), _pairs(tokens), _scored(revoked))


def _pairs(flat: list[bytes]) -> list[tuple[bytes, bytes]]:
    return list(zip(flat[::2], flat[1::2], strict=True))


def _scored(flat: list[bytes]) -> list[tuple[bytes, bytes]]:
    return [(score, member) for member, score in _pairs(flat)]
