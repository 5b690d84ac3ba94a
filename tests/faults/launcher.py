"""Runs the real command line with fault hooks patched in, so that the product holds none.

A file named after a point in the folder $FAULTS arms it, and holds the action. The process that reaches the
point first renames the file to `POINT.fired`, adds its pid, and acts.
"""

import os
import signal
import sys
from pathlib import Path

import msgspec
from redis.exceptions import ConnectionError as Lost

from gradwire.cli import main
from gradwire_workers.dispatch import mailbox
from gradwire_workers.engine.engine import Engine
from gradwire_workers.redis.node import Node
from gradwire_workers.store import journal, past, session_scripts
from gradwire_workers.store.blobs import ledger
from gradwire_workers.store.blobs.payload import Payload
from gradwire_workers.store.blobs.stores import Blobs

_COMMIT_SHA = session_scripts.COMMIT("")[1]


def reach(point):
    armed = f"{os.environ.get('FAULTS')}/{point}"
    if "FAULTS" not in os.environ or not os.access(armed, os.F_OK):
        return
    claimed = Path(f"{armed}.{os.getpid()}")
    try:
        os.rename(armed, claimed)
    except FileNotFoundError:
        return
    actions = claimed.read_text().split()
    claimed.write_text(str(os.getpid()))
    claimed.rename(f"{armed}.fired")
    for action in actions:
        if action == "disconnect":
            raise Lost("injected")
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[action])


def surround(owner, name, point, when=lambda *arguments: True):
    real = getattr(owner, name)

    async def hooked(*arguments, **options):
        if not when(*arguments):
            return await real(*arguments, **options)
        reach(f"before_{point}")
        result = await real(*arguments, **options)
        reach(f"after_{point}")
        return result

    setattr(owner, name, hooked)


def forget_keys():
    real = Engine.submit
    Engine.submit = lambda self, command, *rest: real(self, msgspec.structs.replace(command, key=""), *rest)


def launch(arguments, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    surround(journal, "commit", "commit", lambda link, name, write: write.position > 1)
    surround(journal, "commit", "create", lambda link, name, write: write.position == 1)
    surround(
        journal,
        "run_script",
        "install",
        lambda link, prefix, call, _: call[1] == session_scripts.INSTALL("")[1],
    )
    surround(
        Node, "execute", "pipeline", lambda node, calls, *_: any(_COMMIT_SHA in call[:2] for call in calls)
    )
    surround(past, "split", "split")
    surround(Payload, "finish", "upload", lambda payload: payload.store != "redis")
    surround(Blobs, "release", "release", lambda blobs, ids: ids)
    surround(ledger, "condemn", "condemn", lambda link, ids: ids)
    surround(mailbox, "send", "order", lambda link, to, mail: isinstance(mail, mailbox.Order) and mail.ticket)
    if os.environ.get("FAULTS_NO_DEDUPLICATION"):
        forget_keys()
    # Such as "store.blobs.redis.STAGED_TTL_S=5", to spare a test the wait for leftovers to expire.
    for setting in os.environ.get("FAULTS_CONSTANTS", "").split():
        path, _, value = setting.partition("=")
        module, _, constant = f"gradwire_workers.{path}".rpartition(".")
        assert hasattr(sys.modules[module], constant)
        setattr(sys.modules[module], constant, int(value))
    main(arguments)
