"""Servers and workers that start in milliseconds, as forks of a process that has done their imports."""

import multiprocessing
import os
import subprocess

from tests.faults import launcher
from tests.support import processes
from tests.support.processes import GRADWIRE, Process, environment, eventually

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["gradwire.cli", "gradwire_service.server", "gradwire_workers.cli", "pytest"])


class _Child(_CONTEXT.Process):
    """With those parts of `subprocess.Popen`'s interface that `Process` needs."""

    returncode = _CONTEXT.Process.exitcode

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        if self.exitcode is None:
            raise subprocess.TimeoutExpired(self.name, timeout)
        return self.exitcode

    def send_signal(self, number):
        if self.exitcode is None:
            os.kill(self.pid, number)


class _Forked(Process):
    def start(self):
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        given = (self.arguments[len(GRADWIRE) :], environment(**self.env), self.log)
        self.process = _Child(target=launcher.launch, args=given, daemon=True)
        self.process.start()
        eventually(lambda: self.ready() or self.process.poll() is not None, what="start-up")
        assert self.process.poll() is None, self.output()
        return self


class Server(processes.Server, _Forked):
    pass


class Worker(processes.Worker, _Forked):
    pass
