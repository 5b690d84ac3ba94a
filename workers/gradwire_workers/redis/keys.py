"""Every Redis key. Those of one session share a hash tag, and so a Cluster slot."""

from urllib.parse import quote

# What follows a session's prefix. The Lua scripts get these as constants of the same names.
HEAD = "head"  # hash: format, id, head token, log positions, snapshot, counters, summary, owner
LOG = "log"  # list: the records since the snapshot
BLOBS = "blobs"  # sorted set: "ID:CHUNKS" of each blob in use, scored by the log position that needs it
CHUNK = "chunk:"  # + "ID:INDEX"; a string, with a time to live until a commit adopts it
RECEIPTS = "receipts"  # hash: idempotency key -> receipt
HISTORY = "history"  # sorted set: records scored by version
TOKENS = "tokens"  # hash: a participant token's digest -> its grant
TICKET = "ticket:"  # + command id: the one attempt at a dispatched write that may still commit
DELETED = "deleted:"  # + idempotency key: this deletion was carried out
SYNC = "sync"  # written and removed at once, to give WAIT something to wait for
NEVER = "never"  # never exists; naming it makes Cluster refuse a whole script while its slot migrates

FLEET = "gw:{fleet}:"
SESSIONS = FLEET + "sessions"  # sorted set of "NAME\0ID", in name order
DEADLINES = FLEET + "deadlines"  # sorted set of "NAME\0TIME", scored by time
WORKERS = "workers"  # after FLEET; hash: worker id -> its last heartbeat
MAILBOX = "mailbox"  # after a process's prefix; stream of commands and replies
LARGE_REPLY = "parcel:"  # after a process's prefix, + an id: a Pub/Sub channel, and not a key


def session(name: str) -> str:
    return f"gw:{{s:{quote(name, safe='')}}}:"


def process(process_id: str) -> str:
    return f"gw:{{p:{process_id}}}:"


def chunk(prefix: str, blob_id: str, index: int) -> str:
    return f"{prefix}{CHUNK}{blob_id}:{index}"
