"""`gradwire.local()`: the real server, as a private child process."""

import atexit
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from gradwire._files import FilePath
from gradwire.client import Client
from gradwire.errors import Unavailable

_BANNER = "gradwire is serving on "
_SHUTDOWN_S = 120
# -P keeps a user's own `secrets.py` or `redis.py` off the child's path.
_CHILD = [sys.executable, "-P", "-c", "from gradwire._local import _serve; _serve()"]


class LocalClient(Client):
    """The client that `local` returns. Other clients reach its server with `url` and `api_key`."""

    def __init__(self, flags: list[str]) -> None:
        self.api_key = secrets.token_urlsafe(32)
        self._owner = os.getpid()
        self._cleanup = ExitStack()
        try:
            super().__init__(self._start(flags), api_key=self.api_key)
        except BaseException:
            self._cleanup.close()
            raise
        atexit.register(self.close)

    @property
    def dashboard(self) -> str:
        """A link that opens the dashboard with the key. Browsers do not send the part that holds it."""
        return f"{self.url}/#key={self.api_key}"

    def close(self) -> None:
        """Stops the server, and removes its temporary folder."""
        atexit.unregister(self.close)
        super().close()
        self._server.gone = True
        if os.getpid() == self._owner:  # a forked child must leave its parent's server running
            self._cleanup.close()

    def _start(self, flags: list[str]) -> str:
        scratch = Path(tempfile.mkdtemp(prefix="gradwire-"))
        self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        self.log_file = scratch / "serve.log"
        log = self._cleanup.enter_context(self.log_file.open("a+"))
        # A GRADWIRE_REDIS_URL or GRADWIRE_DATA_DIR meant for another server would make this one shared.
        env = {name: value for name, value in os.environ.items() if not name.startswith("GRADWIRE_")}
        env |= {"GRADWIRE_API_KEY": self.api_key, "GRADWIRE_PORT": "0", "GRADWIRE_DATA_DIR": str(scratch)}
        child = subprocess.Popen(
            [*_CHILD, str(self._owner), scratch, *flags],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # interrupting a notebook's cell signals the whole process group
        )
        self._cleanup.callback(_stop, child)
        for line in child.stdout or ():
            if line.startswith(_BANNER):
                return line.removeprefix(_BANNER).strip()
        status = child.wait()
        log.seek(0)
        reason = log.read().strip().removeprefix("gradwire: ") or f"it ended with status {status}"
        raise Unavailable(f"the local server did not start: {reason}")


def local(data_dir: FilePath | None = None, **flags: str | float) -> LocalClient:
    """Starts a private `gradwire serve` on a free port, with a key of its own, and returns its client.

    The server ends when the client is closed, as `with` does, or when this process ends in any way. Its
    sessions end with it, unless a `data_dir` keeps them. `flags` are `serve`'s, as in `device="numpy"`.
    """
    given = flags if data_dir is None else {**flags, "data_dir": os.fspath(data_dir)}
    return LocalClient([f"--{name.replace('_', '-')}={value}" for name, value in given.items()])


def _stop(child: subprocess.Popen[str]) -> None:
    with child:
        child.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_SHUTDOWN_S)
        finally:
            child.kill()


def _serve() -> None:
    """The child's main. It tidies up after a parent that was killed."""
    from gradwire.cli import main

    parent, scratch, *flags = sys.argv[1:]

    def follow_parent() -> None:
        # A pipe would tell sooner, but the parent's forks would hold it open.
        while os.getppid() == int(parent):
            time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # until the server has its own handler
    try:
        threading.Thread(target=follow_parent, daemon=True).start()
        main(["serve", *flags])
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
