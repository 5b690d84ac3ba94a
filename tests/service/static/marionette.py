"""Drives a stock Firefox by its own Marionette protocol. Playwright needs a build of its own."""

import json
import shutil
import socket
from contextlib import contextmanager

import pytest

from tests.support.processes import Process, eventually

_PROGRAM = shutil.which("firefox-esr") or shutil.which("firefox")
_PREFERENCES = {
    "marionette.port": 0,
    # The pages are at 127.0.0.1, so with this Firefox can reach nothing else.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
}
_ELEMENT = "element-6066-11e4-a52e-4f735466cecf"
ENTER = "\ue007"

needs_firefox = pytest.mark.skipif(not _PROGRAM, reason="Firefox is not on PATH")


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive()  # its greeting
        self.call("NewSession", capabilities={})
        self.call("SetTimeouts", implicit=60_000)
        self.call("SetWindowRect", width=1280, height=1000)

    def _receive(self):
        """A message is its length, a colon and JSON."""
        length = b""
        while not length.endswith(b":"):
            byte = self._stream.read(1)
            assert byte, "Firefox hung up"
            length += byte
        return json.loads(self._stream.read(int(length[:-1])))

    def call(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result.get("value") if isinstance(result, dict) else result

    def evaluate(self, expression, *arguments):
        return self.call("ExecuteScript", script=f"return {expression}", args=arguments)

    def _find(self, xpath):
        return self.call("FindElement", using="xpath", value=xpath)[_ELEMENT]

    def click(self, xpath):
        self.call("ElementClick", id=self._find(xpath))

    def type(self, xpath, text):
        field = self._find(xpath)
        self.call("ElementClear", id=field)
        self.call("ElementSendKeys", id=field, text=text)

    def wait_for(self, text):
        eventually(lambda: text in self.evaluate("document.body.innerText"), what=f"{text!r} on the page")


@contextmanager
def launch(folder):
    folder.mkdir()
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in _PREFERENCES.items()]
    (folder / "user.js").write_text("\n".join(lines))
    arguments = [_PROGRAM, "--headless", "--marionette", "--no-remote", "--profile", folder]
    with Process(arguments, folder / "firefox.log", {"HOME": str(folder)}):
        announced = folder / "MarionetteActivePort"
        port = eventually(lambda: announced.exists() and announced.read_text(), 120, "Firefox's start-up")
        with socket.create_connection(("127.0.0.1", int(port)), 120) as link, link.makefile("rwb") as stream:
            yield Firefox(stream)
