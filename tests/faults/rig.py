"""A fleet of real processes on one Redis deployment, with the launcher's fault hooks."""

import signal
from pathlib import Path

import psutil

from gradwire_workers.redis import keys
from tests.faults.forked import Server, Worker
from tests.support.processes import eventually


class Rig:
    """`apis` have no worker, and `servers` have one. `redis` is a started deployment from `topologies`."""

    def __init__(self, folder, redis, *, apis=2, servers=0, workers=2, blobs="redis", flags=(), env=None):
        self.blobs = blobs
        self.folder = Path(folder)
        self.redis = redis
        self._hooks = self.folder / "hooks"
        self._hooks.mkdir(parents=True)
        env = {"FAULTS": str(self._hooks), **(env or {})}
        flags = ["--device", "numpy", "--blobs", blobs, *flags]
        self.apis = [
            Server(self.folder / f"api-{i}", "--redis-url", redis.url, *flags, *role, env=env)
            for i, role in enumerate([["--no-worker"]] * apis + [[]] * servers)
        ]
        self.workers = [
            Worker(self.folder / f"worker-{i}.log", redis.url, *flags, env=env) for i in range(workers)
        ]
        self.processes = [*self.apis, *self.workers]
        self._worker_count = servers + workers
        self._past_output = []
        self._actions = {}

    def __enter__(self):
        try:
            for process in self.processes:
                process.start()
            for api in self.apis:
                eventually(lambda api=api: len(self.live_workers(api)) == self._worker_count)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes:
            if process.process:
                process.kill()

    def output(self):
        """All that the processes have printed, in this run and earlier ones."""
        return "".join([*self._past_output, *(process.output() for process in self.processes)])

    def live_workers(self, api=None):
        with (api or self.apis[0]).client() as client:
            return {worker["id"]: worker for worker in client.workers()}

    def revive(self, process):
        """Starts again a process that was killed with SIGKILL."""
        assert process.process.wait(60) == -signal.SIGKILL
        self._past_output.append(process.output())
        process.start()

    def head(self, session, field):
        key = keys.session(session) + keys.HEAD
        value = self.redis.ask(self.redis.master_of(key), "HGET", key, field)
        return value and value.decode()

    def owner(self, session):
        """The process whose worker has the session, or None if that one is gone."""
        owner = self.head(session, "owner") or ""
        return next((p for p in self.processes if f"-{p.process.pid}-" in owner), None)

    def arm(self, point, action):
        """The next process to reach `point` of the launcher does `action`: kill, freeze or disconnect."""
        (self._hooks / f"{point}.fired").unlink(missing_ok=True)
        self._actions[point] = action
        (self._hooks / "arming").write_text(action)
        (self._hooks / "arming").rename(self._hooks / point)

    def fired(self, point):
        """Waits for an armed point to be reached, and returns the process that reached it."""
        mark = self._hooks / f"{point}.fired"
        eventually(mark.exists, 120, f"reaching {point}")
        reached = next(p for p in self.processes if p.process.pid == int(mark.read_text()))
        if "freeze" in self._actions[point]:
            eventually(lambda: psutil.Process(reached.process.pid).status() == psutil.STATUS_STOPPED)
        return reached
