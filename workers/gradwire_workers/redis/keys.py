"""Every Redis key. Those of one session share a hash tag, and so a Cluster slot."""

import itertools
from binascii import crc_hqx
from functools import cache
from urllib.parse import quote

from redis import crc

# What follows a session's prefix. The Lua scripts get these as constants of the same names.
HEAD = "head"  # hash: format, id, head token, log positions, snapshot, counters, summary, owner
LOG = "log"  # list: the records since the snapshot
BLOBS = "blobs"  # sorted set: "ID:CHUNKS" of each blob in use, by log position; 0 chunks if outside Redis
CHUNK = "chunk:"  # + "ID:INDEX"; a string, with a time to live until a commit adopts it
PAST = "past"  # sorted set: the segments that hold kept versions, each scored by the last that it was for
SEGMENT = "segment:"  # + ID: a list of records. With ":blobs" too, a sorted set like BLOBS
RECEIPTS = "receipts"  # hash: idempotency key -> receipt
HISTORY = "history"  # sorted set: records scored by version
EVENTS = "events:"  # + a trail's name; sorted set: events as JSON, by the time in microseconds
SCORES = "scores:"  # + "evaluation" or "training"; sorted set: what sites reported, in order of version
TOKENS = "tokens"  # hash: a participant token's digest -> its grant
REVOKED = "revoked"  # sorted set: the digests of revoked tokens, by time, so that no backup revives them
TICKET = "ticket:"  # + command id: the one attempt at a dispatched write that may still commit
DELETED = "deleted:"  # + idempotency key: this deletion was carried out
SYNC = "sync"  # written and removed at once, to give WAIT something to wait for
NEVER = "never"  # never exists; naming it makes Cluster refuse a whole script while its slot migrates

# After a ledger's prefix. See `ledger`.
ADOPTED = "adopted"  # set: the ids of the blobs outside Redis that are in use
DEAD = "dead:"  # + a blob's id: a sweeper is removing it, so no commit may adopt it

FLEET = "gw:{fleet}:"
STORE = FLEET + "store"  # hash: the blob store's id and generation
SESSIONS = FLEET + "sessions"  # sorted set of "NAME\0ID", in name order
DEADLINES = FLEET + "deadlines"  # sorted set of "NAME\0TIME", scored by time
WORKERS = "workers"  # after FLEET; hash: worker id -> its last heartbeat
MAILBOX = "mailbox"  # after a process's prefix; stream of commands and replies
LARGE_REPLY = "parcel:"  # after a process's prefix, + an id: a Pub/Sub channel, and not a key


def session(name: str) -> str:
    return f"gw:{{s:{quote(name, safe='')}}}:"


def ledger(tag: str) -> str:
    """The prefix under which one Cluster slot lists its blobs outside Redis.

    A sweeper knows a blob only by its id. The id holds this tag, which leads to the slot of its session.
    """
    return f"gw:{{l:{tag}}}:"


def ledger_tag(name: str) -> str:
    """The tag of the ledger in this session's slot: six hexadecimal digits."""
    return _tag_in_slot(crc.key_slot(session(name).encode()))


@cache
def _tag_in_slot(slot: int) -> str:
    # This is Redis's own hash of a tag. The search takes about 4 ms.
    number = next(
        n for n in itertools.count() if crc_hqx(b"l:%06x" % n, 0) % crc.REDIS_CLUSTER_HASH_SLOTS == slot
    )
    return f"{number:06x}"


def process(process_id: str) -> str:
    return f"gw:{{p:{process_id}}}:"


def chunk(prefix: str, blob_id: str, index: int) -> str:
    return f"{prefix}{CHUNK}{blob_id}:{index}"
