"""Real gradwire and Redis processes on loopback, for tests and benchmarks."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import redis

import gradwire


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, timeout_s=60, what="the condition"):
    """The first true value of `condition()`. The timeout only bounds a failure; it measures nothing."""
    end = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < end, f"{what} did not hold in {timeout_s} s"
        time.sleep(0.02)
    return value


def is_alive(process):
    """A process may end, and be reaped, between any two looks at it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def environment(**extra):
    """This process's environment, less any gradwire settings of the person who runs the tests."""
    return {name: value for name, value in os.environ.items() if not name.startswith("GRADWIRE_")} | extra


class Process:
    """A child that is stopped on leaving `with`. All that it prints goes to `log`."""

    def __init__(self, arguments, log, env=None):
        self.arguments = [str(a) for a in arguments]
        self.log = Path(log)
        self.env = env or {}
        self.process = None

    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment(**self.env)
            )
        try:
            eventually(lambda: self.process.poll() is not None or self.ready(), what="start-up")
            assert self.process.poll() is None, self.output()
        except BaseException:
            self.kill()
            raise
        return self

    def ready(self):
        return True

    def output(self):
        return self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Sends SIGTERM, and returns the exit status."""
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            return self.process.wait(90)
        finally:
            self.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


GRADWIRE = [sys.executable, "-m", "gradwire"]


class Server(Process):
    """`gradwire serve`, with its data under `folder`. After a restart it has the same address."""

    def __init__(self, folder, *flags, env=None, program=GRADWIRE):
        self.data = Path(folder) / "data"
        self.port = 0
        self._command = [*program, "serve", "--data-dir", self.data, *flags]
        super().__init__([], Path(folder) / "serve.log", env)

    def start(self):
        self.arguments = [str(part) for part in (*self._command, "--port", self.port)]
        return super().start()

    def ready(self):
        if found := re.search(r"serving on (\S+:(\d+))\n", self.output()):
            self.url = found[1]
            self.port = int(found[2])
        return found

    def client(self, **options):
        return gradwire.Client(self.url, **{"api_key": self.env.get("GRADWIRE_API_KEY"), **options})

    def http(self, **options):
        return httpx.Client(base_url=self.url, timeout=60, trust_env=False, **options)

    def redis_process(self):
        """The built-in Redis, or None while it is down."""
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "server" in child.name() and is_alive(child):
                    return child
        return None

    def redis(self):
        return redis.Redis.from_url(re.search(r"unix://\S+", self.output())[0])


class Worker(Process):
    def __init__(self, log, redis_url, *flags, env=None):
        super().__init__([*GRADWIRE, "worker", "--redis-url", redis_url, *flags], log, env)

    def ready(self):
        if found := re.search(r"gradwire worker (\S+)\n", self.output()):
            self.id = found[1]
        return found


class Redis(Process):
    """A redis-server that syncs each write, unless `settings` such as "--appendonly", "no" say otherwise."""

    def __init__(self, folder, *settings):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        Path(folder).mkdir(parents=True, exist_ok=True)
        base = ["--bind", "127.0.0.1", "--port", self.port, "--dir", folder, "--save", ""]
        durable = ["--appendonly", "yes", "--appendfsync", "always"]
        super().__init__(["redis-server", *base, *durable, *settings], Path(folder) / "redis.log")

    def ready(self):
        return "Ready to accept connections" in self.output()

    def client(self):
        return redis.Redis.from_url(self.url)
