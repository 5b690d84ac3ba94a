"""Plug-ins beside a real server: the example as pip installs it, broken ones, and ones that change."""

import shutil
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest

import gradwire
from tests.support.plugins import EXAMPLE, lay_out, lay_out_example, on_path
from tests.support.processes import Redis, Server, Worker, environment, eventually

FAULTY = """
import numpy as np
from gradwire_workers.plugins import Name, Rule, WeightedSum

class Untraceable(Rule):
    names = (Name("untraceable", "Uses what no kernel has"),)
    def scalars(self, t, lr, memory):
        return {}
    def update(self, h, p, g):
        return (p - np.tanh(g),)

class Late(Rule):
    names = (Name("late", "Fails at its second step"),)
    def scalars(self, t, lr, memory):
        return {"lr": {1: 1.0}[t]}
    def update(self, h, p, g):
        return (p - h.lr * g,)

class Huge(Rule):
    names = (Name("huge", "Has a default that no message can carry"),)
    count: int = 10**30

class Raising(WeightedSum):
    def factors(self, clients, norms):
        raise RuntimeError("no factors today")
"""
UNLOADABLE = {
    "absent": ("no_such_module:Rule", "ModuleNotFoundError"),
    "exits": ("exits:Rule", "SystemExit"),
    "huge": ("faulty:Huge", "OverflowError"),
    "misnamed": ("faulty:Late", "lack 'misnamed'"),
    "number": ("math:pi", "not a subclass of Rule"),
    "twice": ("faulty:Late", "two entry points"),
}
GRADIENTS = np.random.default_rng(0).normal(size=(6, 7))
FAIR = {"quorum": 2, "aggregator": {"name": "qfedavg", "q": 1, "client_lr": 0.5}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder of packages: the example, installed from a copy outside the checkout, and faulty ones."""
    folder = tmp_path_factory.mktemp("site")
    source = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("source") / "plugin")
    install = ["install", "-q", "--no-index", "--no-build-isolation", "--target", folder, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, cwd=folder)
    rules = {name: target for name, (target, _) in UNLOADABLE.items()}
    rules |= {"untraceable": "faulty:Untraceable", "late": "faulty:Late", "sgd": "faulty:Late"}
    entry_points = {"gradwire.rules": rules, "gradwire.aggregators": {"raising": "faulty:Raising"}}
    lay_out(folder, "faulty", "0.3", entry_points, faulty=FAULTY, exits="raise SystemExit(3)")
    lay_out(folder, "rival", "2", {"gradwire.rules": {"twice": "faulty:Late"}})
    return folder


@pytest.fixture(scope="module")
def plugged(site, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), env=on_path(site)) as server, server.client() as client:
        assert "plug-in     adan (gradwire-example 1.0 " in server.output()
        yield client


def test_the_example_rule_is_listed_and_follows_optax(plugged, name):
    (entry,) = [entry for entry in plugged.optimizers() if entry["name"] == "adan"]
    assert entry["schema"]["properties"]["betas"]["default"] == [0.98, 0.92, 0.99]
    settings = {"name": "Adan", "lr": 0.1, "weight_decay": 0.2}
    session = plugged.create(name, optimizer=settings, parameters={"w": np.ones(7)})
    with jax.enable_x64(True):
        theirs = optax.adan(0.1, weight_decay=0.2)
        w = jax.numpy.ones(7)
        state = theirs.init(w)
        for gradient in GRADIENTS:
            change, state = theirs.update(jax.numpy.array(gradient), state, w)
            w += change
            np.testing.assert_allclose(session.step({"w": gradient})["w"], w, rtol=1e-10)
    with pytest.raises(gradwire.Invalid, match="plugin: cannot change"):
        session.configure(optimizer={"plugin": "other 1 0"})


def test_the_example_aggregator_takes_its_settings_and_refuses_a_client_without_its_loss(plugged, name):
    with pytest.raises(gradwire.Invalid, match=r"aggregator\.client_lr: Field required"):
        plugged.create(name, federation={"quorum": 2, "aggregator": "qfedavg"})
    session = plugged.create(
        name, federation=FAIR, parameters={"w": [0.0], "v": [0.0], "running_mean": [0.0]}
    )
    with pytest.raises(gradwire.Invalid, match="needs the metric 'train_loss'"):
        session.submit(client="a", base_version=0, deltas={"w": [1.0]})
    for client, loss, weight, deltas in [("b", 3, 3, {"w": [3.0], "v": [4.0]}), ("a", 1, 1, {"w": [1.0]})]:
        own = {"metrics": {"train_loss": loss}, "buffers": {"running_mean": [4.0 * loss]}, "weight": weight}
        session.submit(client=client, base_version=0, deltas=deltas, **own)
    total = (2 * 1) ** 2 + (2 * 5) ** 2 + 2 * (1 + 3)
    expected = {"w": 2 * (1 * 1 + 3 * 3) / total, "v": 2 * 3 * 4 / total, "running_mean": (4 + 3 * 12) / 4}
    assert {name: value[0] for name, value in session.parameters().items()} == pytest.approx(expected)
    changed = session.configure(federation={"quorum": 3})["settings"]["federation"]["aggregator"]
    assert changed["q"] == 1 and changed["plugin"].startswith("gradwire-example 1.0 ")


@pytest.mark.parametrize("rule", UNLOADABLE)
def test_a_plugin_that_does_not_load_is_left_out_and_says_why(plugged, name, rule):
    assert rule not in [entry["name"] for entry in plugged.optimizers()]
    with pytest.raises(gradwire.Invalid, match=f"faulty 0.3.*failed to load.*{UNLOADABLE[rule][1]}"):
        plugged.create(name, optimizer=rule)


def test_a_plugin_cannot_take_a_built_in_name_and_a_request_cannot_name_code(plugged, name):
    session = plugged.create(name, optimizer={"name": "sgd", "lr": 0.5}, parameters={"w": 3})
    assert session.step({"w": 2}) == {"w": 2}
    with pytest.raises(gradwire.Invalid, match="unknown optimizer"):
        plugged.create(f"{name}-code", optimizer="faulty:Late")


@pytest.mark.parametrize(
    ("rule", "steps", "says"), [("untraceable", 0, "numpy.tanh"), ("late", 1, "KeyError")]
)
def test_a_rule_that_raises_refuses_the_step_and_changes_nothing(plugged, name, rule, steps, says):
    session = plugged.create(name, optimizer=rule, parameters={"w": 3})
    for _ in range(steps):
        session.step({"w": 1})
    with pytest.raises(gradwire.Invalid, match=f"the plug-in faulty 0.3 .*{says}"):
        session.step({"w": 1})
    assert session.parameters() == {"w": 3 - steps} and session.status()["version"] == steps


def test_an_aggregator_that_raises_abandons_its_round(plugged, name):
    session = plugged.create(name, federation={"quorum": 1, "aggregator": "raising"}, parameters={"w": 3})
    session.submit(client="a", base_version=0, deltas={"w": 1})
    assert session.parameters() == {"w": 3}
    assert "no factors today" in session.status()["round"]["last_abandoned"]["reason"]


def test_only_the_workers_need_the_package(site, tmp_path):
    with Redis(tmp_path / "redis") as redis:
        worker = Worker(tmp_path / "worker.log", redis.url, "--device", "numpy", env=on_path(site))
        with (
            worker,
            Server(tmp_path, "--no-worker", "--redis-url", redis.url) as server,
            server.client() as client,
        ):
            eventually(lambda: "adan" in [entry["name"] for entry in client.optimizers()])
            assert "rules" not in client.workers()[0]
            assert client.create("run", optimizer="adan", parameters={"w": 3}).step({"w": 1})["w"] < 3


def test_the_command_checks_what_is_installed(site):
    command = [sys.executable, "-m", "gradwire_workers.plugins", "adan", "qfedavg", "late", "absent"]
    done = subprocess.run(command, env=environment(**on_path(site)), cwd=site, capture_output=True, text=True)
    verdicts = dict(line.split()[:2] for line in done.stdout.splitlines())
    assert verdicts == {"adan:": "ok", "qfedavg:": "ok", "late:": "FAILED:", "absent:": "FAILED:"}
    assert done.returncode == 1


def test_a_log_is_replayed_only_by_the_version_that_made_it(plugged, name, tmp_path):
    site = tmp_path / "site"
    lay_out_example(site)
    unbroken = plugged.create(name, optimizer="adan", parameters={"w": np.ones(7)})
    expected = [unbroken.step({"w": gradient})["w"] for gradient in GRADIENTS]
    with Server(tmp_path, "--device", "numpy", env=on_path(site)) as server, server.client() as client:
        session = client.create("run", optimizer="adan", parameters={"w": np.ones(7)})
        for gradient in GRADIENTS[:4]:
            session.step({"w": gradient})
        checkpoint = session.checkpoint()
        client.create("fair", federation=FAIR, parameters={"w": 0})
        client.create("spare", optimizer="adan")

        def restart():
            server.kill()
            server.start()

        # The rule's package has another version, and the aggregator's is gone.
        lay_out(site, "gradwire-example", "1.1", {"gradwire.rules": {"adan": "gradwire_example.adan:Adan"}})
        restart()
        with pytest.raises(
            gradwire.MissingPlugin, match=r"'gradwire-example 1\.0 .* has gradwire-example 1\.1"
        ):
            session.step({"w": GRADIENTS[4]})
        with pytest.raises(
            gradwire.MissingPlugin, match=r"'qfedavg' needs .*gradwire-example 1\.0 .* lacks it"
        ):
            client.session("fair").parameters()
        assert len(client.sessions()) == 3
        client.session("fair").delete()
        client.create("spare", optimizer="sgd", if_exists="replace")
        upgraded = client.restore("upgraded", checkpoint)
        assert "1.1" in upgraded.status()["settings"]["optimizer"]["plugin"]
        assert np.array_equal(upgraded.step({"w": GRADIENTS[4]})["w"], expected[4])

        # An edit of its source counts as another version too.
        lay_out_example(site)
        source = site / "gradwire_example/adan.py"
        source.write_text(source.read_text().replace("p - step", "p - 2 * step"))
        restart()
        with pytest.raises(gradwire.MissingPlugin):
            session.parameters()

        lay_out_example(site)
        restart()
        assert np.array_equal(session.step({"w": GRADIENTS[4]})["w"], expected[4])
