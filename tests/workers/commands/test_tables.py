"""One row for each aggregator and each mode. A new one is its file, and a row here."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradwire_workers
from gradwire import errors
from gradwire_workers.commands.footprint import footprint
from gradwire_workers.federation.aggregators import METHODS
from gradwire_workers.federation.settings import MODE_TRAITS
from tests.support.machine import Machine, values
from tests.support.paths import ROOT
from tests.support.plugins import on_path
from tests.support.processes import environment

SENT = [0, 1, 2, 4, 8, 16, 1000]
# The aggregator's settings, and where a model at 0 ends when seven clients send those values.
AGGREGATORS = {
    "mean": ({}, 1031 / 7),
    "median": ({}, 4),
    "trimmed_mean": ({"trim": 0.2}, (1 + 2 + 4 + 8 + 16) / 5),
    "krum": ({"keep": 2}, (2 + 4) / 2),
    "bulyan": ({}, (1 + 2 + 0) / 3),
}
# The mode's settings, and where a model at 0 ends when one client sends 8 and another sends 16.
MODES = {
    "rounds": ({"quorum": 2}, 12),
    "buffered": ({"quorum": 2}, 12),
    "async": ({"alpha": 0.5}, 4 + (16 - 4) / 2),
    "elastic": ({"alpha": 0.25}, 2 + (16 - 2) / 4),
}


def run(federation, sent):
    """The model at the end. After each contribution, the log and the memory must both hold."""
    machine = Machine({"w": [0]}, federation=federation)
    for client, value in enumerate(sent):
        machine.contribute(str(client), [value])
        assert machine.replayed() == (machine.session, values(machine.arrays))
        arrays = [array for field in machine.arrays for array in machine.arrays[field].values()]
        assert sum(array.nbytes + 512 for array in arrays) <= footprint(machine.session)
    return machine.w[0]


def test_the_tables_have_every_name():
    assert (set(AGGREGATORS), set(MODES)) == ({"mean", *METHODS}, set(MODE_TRAITS))


@pytest.mark.parametrize("name", AGGREGATORS)
def test_an_aggregator(name):
    settings, expected = AGGREGATORS[name]
    assert run({"quorum": len(SENT), "aggregator": {"name": name, **settings}}, SENT) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("name", MODES)
def test_a_mode(name):
    settings, expected = MODES[name]
    assert run({"mode": name, **settings}, [8, 16]) == pytest.approx(expected)


@pytest.mark.parametrize("federation", [{"quorum": 3, "aggregator": "largest"}, {"mode": "eager"}])
def test_a_name_with_no_implementation_is_refused(federation):
    with pytest.raises(errors.Invalid, match="should be"):
        Machine({"w": [0]}, federation=federation)


NEW_FILES = {
    "federation/aggregators/largest.py": """
from gradwire_workers.federation.aggregators.base import AggregationMethod
from gradwire_workers.federation.aggregators.shared import sorted_block

class Largest(AggregationMethod):
    name = "largest"
    rank: int = 1

    def combine(self, backend, arrays, weights):
        return lambda part: sorted_block(backend, arrays, part)[:, -self.rank]
""",
    "commands/federated/modes/eager.py": """
from gradwire_workers.commands.federated.modes.fedasync import FedAsync
from gradwire_workers.federation.settings import ModeTraits

class Eager(FedAsync):
    name = "eager"
    traits = ModeTraits({"alpha": 1.0})
""",
}


def test_one_new_file_adds_an_aggregator_or_a_mode(tmp_path):
    copy = shutil.copytree(Path(gradwire_workers.__file__).parent, tmp_path / "gradwire_workers")
    for path, text in NEW_FILES.items():
        (copy / path).write_text(text)
    program = f"""
from {__name__} import SENT, run
print(run({{"quorum": 7, "aggregator": {{"name": "largest", "rank": 2}}}}, SENT))
print(run({{"mode": "eager"}}, [8, 3]))
"""
    env = environment(**on_path(tmp_path))
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=env).split() == [
        b"16.0",
        b"3.0",
    ]
