"""The redis-server that `gradwire serve` starts and supervises when it is given no URL."""

import asyncio
import fcntl
import logging
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from redis.asyncio import Redis
from redis.exceptions import RedisError

from gradwire.errors import Damaged, Invalid, Unavailable
from gradwire_service.redis_server import tail, upkeep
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
    "rdbcompression": "no",  # Gradients do not compress.
    "auto-aof-rewrite-percentage": "0",  # `upkeep` decides when the file is written again.
    "aof-load-truncated": "no",  # `tail` decides what may be cut off.
}
# How Redis says that it cannot read its file.
_DAMAGE = re.compile(r"# (.*(?:Bad file format|Unexpected end of file|Unknown command|RDB|manifest|exist).*)")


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
            env=upkeep.ENVIRONMENT | os.environ,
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


class _Supervisor:
    """Keeps one redis-server running in a folder."""

    def __init__(self, arguments: list[str], folder: Path, lock: int, client: Redis) -> None:
        self._arguments = arguments
        self._folder = folder
        self._lock = lock
        self._client = client
        self._running: _Redis | None = None

    async def start(self) -> None:
        """Returns once it has read its file."""
        upkeep.keep_ballast(self._folder)
        last = tail.last_file(self._folder / "appendonlydir")
        cut_bytes = tail.cut_zeros(last) if last else 0
        failure = await self._launch()
        if failure and last and "Unexpected end of file" in failure:
            unfinished_bytes = await asyncio.to_thread(tail.cut_unfinished_write, last)
            cut_bytes += unfinished_bytes
            if unfinished_bytes:
                failure = await self._launch()
        if cut_bytes:
            _log.warning("cut an unfinished write off Redis's file", extra={"file": last, "bytes": cut_bytes})
        if failure is None:
            return
        if damage := _DAMAGE.search(failure):
            raise Damaged(
                f"Redis's file in {self._folder} is damaged, and has been left as it is. Restore a backup "
                f"into a new --data-dir. Redis says: {damage[1][:200]}"
            )
        raise Unavailable(f"redis-server did not start; see {self._folder / 'redis.log'}")

    async def restart_if_ended(self) -> None:
        status = self._running.process.poll() if self._running else None
        if status is not None:
            log = self._folder / "redis.log"
            _log.warning("redis-server ended, and is started again", extra={"status": status, "log": log})
            try:
                await self.start()
            finally:
                await asyncio.sleep(0.5)

    def stop(self) -> None:
        if self._running:
            self._running.stop()

    async def _launch(self) -> str | None:
        """None once Redis answers, or else what it logged before it ended."""
        self.stop()
        log = self._folder / "redis.log"
        logged_bytes = log.stat().st_size if log.exists() else 0
        (self._folder / _SOCKET).unlink(missing_ok=True)
        self._running = _Redis(self._arguments, self._folder, self._lock)
        while self._running.process.poll() is None:
            with suppress(RedisError):
                await self._client.dbsize()
                return None
            await asyncio.sleep(0.005)
        return log.read_bytes()[logged_bytes:].decode(errors="replace") if log.exists() else ""


@asynccontextmanager
async def run(data_folder: Path, persistent: bool, holds_blobs: bool) -> AsyncIterator[str]:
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
        # Blobs have checksums of their own, and are too large to check twice.
        chosen["rdbchecksum"] = "no" if holds_blobs else "yes"
        arguments = [os.path.abspath(program)]
        arguments += [part for name, value in (_SETTINGS | chosen).items() for part in (f"--{name}", value)]
        url = f"unix://{quote(os.fsencode(_reachable(folder, stack) / _SOCKET))}"
        client = await stack.enter_async_context(Redis.from_url(url, protocol=2))
        supervisor = _Supervisor(arguments, folder, lock, client)
        stack.callback(supervisor.stop)
        await supervisor.start()
        jobs = Tasks()
        stack.push_async_callback(jobs.close)
        jobs.repeat("Redis's restart", supervisor.restart_if_ended, 0.1)
        jobs.repeat("Redis's memory", upkeep.Memory(client).purge, 1.0)
        if persistent:
            jobs.repeat("Redis's files", upkeep.Files(client, folder, holds_blobs).look, 0.1)
        yield url


async def _claim(folder: Path, stack: AsyncExitStack) -> int:
    """Locks the folder: two servers on one append-only file would lose acknowledged writes."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        ours = stack.enter_context((folder / "serve.lock").open("a"))
        redis = stack.enter_context((folder / "redis.lock").open("a"))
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
