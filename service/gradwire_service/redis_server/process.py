"""The redis-server that `gradwire serve` starts and supervises when it is given no URL."""

import asyncio
import fcntl
import logging
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from urllib.parse import quote

from gradwire.errors import Invalid, Unavailable
from gradwire_service.redis_server.upkeep import ENVIRONMENT, Upkeep
from gradwire_workers.runtime import machine
from gradwire_workers.runtime.tasks import Tasks

_log = logging.getLogger("gradwire.redis")

_SOCKET = "redis.sock"
_LONGEST_SOCKET_PATH = 100
_EARLIER_REDIS_S = 60.0
_SETTINGS = {
    "port": "0",
    "unixsocket": _SOCKET,
    "unixsocketperm": "700",
    "logfile": "redis.log",
    "loglevel": "warning",
    "save": "",
    "maxmemory-policy": "noeviction",
    "appendfsync": "always",
    # Gradients do not compress, and each blob and record has a checksum of its own.
    "rdbcompression": "no",
    "rdbchecksum": "no",
    "auto-aof-rewrite-percentage": "0",  # until `Upkeep` knows the data's size
}


def default_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "gradwire"


class _Redis:
    """One run of redis-server, which ends when this process does, even by `kill -9`."""

    def __init__(self, arguments: list[str], folder: Path, lock: int) -> None:
        for unfinished in folder.glob("temp-*.aof"):  # a rewrite that a crash cut short
            unfinished.unlink(missing_ok=True)
        quiet = subprocess.DEVNULL
        # In a session of its own, so that Ctrl-C leaves it running while the service drains. It inherits the
        # lock, and works in its folder, so that no path needs quoting or is too long for a socket.
        self.process = subprocess.Popen(
            arguments,
            cwd=folder,
            env=ENVIRONMENT | os.environ,
            pass_fds=[lock],
            start_new_session=True,
            stdin=quiet,
            stdout=quiet,
        )
        # The shell's read returns when this process ends and its pipe closes. It then stops Redis.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", f"read _; kill {self.process.pid}"],
            stdin=subprocess.PIPE,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_EARLIER_REDIS_S)
        except subprocess.TimeoutExpired:
            self.process.kill()  # every acknowledged write is in its file already
            self.process.wait()
        self._watchdog.kill()
        self._watchdog.communicate()


@asynccontextmanager
async def run(data_folder: Path, persistent: bool) -> AsyncIterator[str]:
    """Yields the URL. Without `persistent`, nothing is written to disk."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        raise Invalid(
            "redis-server is not on PATH; install it (`apt install redis-server`, `brew install redis` or "
            "`conda install -c conda-forge redis-server`), or give --redis-url"
        )
    folder = data_folder.expanduser().absolute() / "redis"
    async with AsyncExitStack() as stack:
        lock = await _claim(folder, stack)
        if not persistent and (folder / "appendonlydir").exists():
            raise Invalid(
                f"{data_folder} holds durable sessions; --durability memory needs another --data-dir"
            )
        chosen = {"appendonly": "yes" if persistent else "no", "maxmemory": str(machine.memory_bytes() // 2)}
        arguments = [os.path.abspath(program)]
        arguments += [part for name, value in (_SETTINGS | chosen).items() for part in (f"--{name}", value)]
        (folder / _SOCKET).unlink(missing_ok=True)
        running = [_Redis(arguments, folder, lock)]
        stack.callback(lambda: running[0].stop())
        while not (folder / _SOCKET).exists():
            if running[0].process.poll() is not None:
                raise Unavailable(f"redis-server did not start; see {folder / 'redis.log'}")
            await asyncio.sleep(0.005)
        jobs = Tasks()
        stack.push_async_callback(jobs.close)
        jobs.repeat("Redis's restart", lambda: _restart_if_ended(running, arguments, folder, lock), 0.1)
        url = f"unix://{quote(os.fsencode(_reachable(folder, stack) / _SOCKET))}"
        upkeep = Upkeep(url)
        stack.push_async_callback(upkeep.close)
        jobs.repeat("Redis's memory", upkeep.purge, 1.0)
        if persistent:
            jobs.repeat("Redis's file", lambda: upkeep.follow(folder / "appendonlydir"), 0.1)
        yield url


async def _claim(folder: Path, stack: AsyncExitStack) -> int:
    """Locks the folder: two servers on one append-only file would lose acknowledged writes."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        ours, redis = (
            stack.enter_context((folder / name).open("a")) for name in ("serve.lock", "redis.lock")
        )
    except OSError as error:
        raise Invalid(f"cannot use {folder} for data: {error.strerror}") from None
    if not _try_lock(ours.fileno()):
        raise Invalid(f"another gradwire serve is using {folder.parent}; stop it, or give another --data-dir")
    give_up = time.monotonic() + _EARLIER_REDIS_S
    while not _try_lock(redis.fileno()):  # the Redis of a killed server is still shutting down
        if time.monotonic() > give_up:
            raise Invalid(f"a redis-server from an earlier run is still using {folder}; stop it first")
        await asyncio.sleep(0.02)
    return redis.fileno()


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _reachable(folder: Path, stack: AsyncExitStack) -> Path:
    """The folder, by a path that fits in a socket's address and in a URL."""
    if len(str(folder / _SOCKET)) <= _LONGEST_SOCKET_PATH and str(folder).isascii():
        return folder
    link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gradwire-", dir="/tmp"))) / "redis"
    link.symlink_to(folder)
    return link


async def _restart_if_ended(running: list[_Redis], arguments: list[str], folder: Path, lock: int) -> None:
    status = running[0].process.poll()
    if status is not None:
        _log.warning(
            "redis-server ended, and is started again", extra={"status": status, "log": folder / "redis.log"}
        )
        running[0].stop()
        running[0] = _Redis(arguments, folder, lock)
        await asyncio.sleep(0.5)
