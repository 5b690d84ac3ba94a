import json
from dataclasses import dataclass

import pytest

from gradwire.cli import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, status, text):
        """Whether it failed with this status and one line, which holds `text`."""
        assert (self.status, self.out, self.err.count("\n")) == (status, "", 1), self
        return self.err.startswith("gradwire: ") and text in self.err


@pytest.fixture
def run(server, monkeypatch, capsys, tmp_path):
    """Runs a command in this process, in an empty folder, against the shared server."""
    monkeypatch.setenv("GRADWIRE_URL", server.url)
    monkeypatch.delenv("GRADWIRE_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Result(ended.value.code or 0, *capsys.readouterr())

    return command


@pytest.fixture
def session(client, name):
    return client.create(
        name, optimizer={"name": "sgd", "lr": 0.5, "momentum": 0.5}, parameters={"w": [1, 2]}
    )
