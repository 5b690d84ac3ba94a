import json
import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import gradwire
from gradwire.cli.settings import assigned
from tests.support.processes import GRADWIRE, environment

SETTINGS = {"optimizer": {"name": "adam", "lr": 0.25}, "clip": {"norm": 2.0}}
MODEL = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "seen": np.array([7])}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("s.json", json.dumps(SETTINGS).encode()),
        ("s.json", json.dumps(SETTINGS, indent=1).replace("\n", "\r\n").encode("utf-8-sig")),
        ("s.json", json.dumps(SETTINGS).encode("utf-16")),
        ("s.toml", '[optimizer]\nname = "adam"\nlr = 0.25\n[clip]\nnorm = 2\n'.encode("utf-8-sig")),
    ],
)
def test_create_from_files(run, client, name, file, content):
    Path(file).write_bytes(content)
    save_file(MODEL, "model.safetensors", {"format": "pt"})
    status = run("create", name, "-s", file, "-m", "model.safetensors", "optimizer.eps=.5", "--json").json()
    assert status["settings"]["optimizer"].items() >= {"name": "adam", "lr": 0.25, "eps": 0.5}.items()
    assert status["settings"]["clip"]["norm"] == 2
    stored = client.session(name).parameters()
    for key, tensor in MODEL.items():
        np.testing.assert_array_equal(stored[key], tensor, strict=True)


def test_create_with_parameters_in_the_settings(run, client, name):
    parameters = {"a": [1, 2], "b": {"shape": [2, 1], "data": [3, 4]}}
    Path("s.json").write_text(json.dumps({**SETTINGS, "dtype": "float32", "parameters": parameters}))
    assert run("create", name, "-s", "s.json").out == f"{name}: adam at lr 0.25, 4 parameters, version 0\n"
    np.testing.assert_array_equal(client.session(name).parameters()["b"], np.float32([[3], [4]]), strict=True)


@pytest.mark.parametrize(
    ("flag", "content", "reason"),
    [
        ("-m", b"", "file: it is not safetensors"),
        ("-m", b"PK\x03\x04" + bytes(40), "torch.save"),
        ("-m", None, "file: No such file"),
        ("-s", b"optimizer:\n  name: adam\n", "settings are JSON, unless"),
        ("-s", b"[]", "settings are an object"),
        ("-s", b'{"name": "other"}', "'name' is not a setting"),
        ("-s", b'{"clipp": {}}', "clip"),
        ("-s", b'{"parameters": {"w": [[1], [2, 3]]}}', "'w' cannot be read"),
        ("-s", b'{"parameters": {"w": ["1"]}}', "other than numbers"),
    ],
)
def test_a_bad_file_replaces_nothing(run, session, flag, content, reason):
    if content is not None:
        Path("file").write_bytes(content)
    before = session.status()
    assert run("create", session.name, "optimizer=adam", flag, "file", "--if-exists", "replace").refused(
        1, reason
    )
    assert session.status() == before


def test_a_name_in_use(run, session):
    assert run("create", session.name, "optimizer=adam").refused(4, "--if-exists")
    assert (
        run("create", session.name, "optimizer=adam", "--if-exists=replace", "--json").json()["optimizer"]
        == "adam"
    )


def test_set_changes_only_what_it_names(run, session):
    session.configure(clip={"value": 9}, schedule={"name": "exponential", "rate": 0.5, "every": 10})
    settings = run("set", session.name, "lr=1e-1", "clip.norm=50", "schedule.every=20", "--json").json()[
        "settings"
    ]
    assert settings["clip"] == {"value": 9, "norm": 50, "global_norm": None}
    assert (settings["schedule"]["rate"], settings["schedule"]["every"]) == (0.5, 20)
    assert session.step({"w": [10, 0]})["w"].tolist() == [1 - 0.1 * 9, 2]
    settings = run("set", session.name, "clip=None", "schedule.steps=5", "schedule=cosine", "--json").json()[
        "settings"
    ]
    assert (settings["clip"], settings["schedule"]["name"]) == (None, "cosine")


def test_a_hyperparameter_needs_no_prefix(run, session):
    assert run("set", session.name, "momentum=0.25", "max_staleness=3").status == 0
    settings = session.status()["settings"]
    assert (settings["optimizer"]["momentum"], settings["max_staleness"]) == (0.25, 3)


def test_set_keeps_the_rest_of_a_nested_setting(run, client, name):
    federation = {"quorum": 9, "aggregator": {"name": "krum", "attackers": 2}}
    client.create(name, federation=federation, parameters={"w": [1]})
    changed = run("set", name, "federation.aggregator.keep=3", "--json").json()["settings"]["federation"]
    assert changed["aggregator"].items() >= {"name": "krum", "attackers": 2, "keep": 3}.items()
    changed = run("set", name, "federation.aggregator=median", "--json").json()["settings"]["federation"]
    assert (changed["aggregator"]["name"], changed["quorum"]) == ("median", 9)


@pytest.mark.parametrize(
    ("assignment", "status", "reason"),
    [
        ("lr", 2, "SETTING=VALUE"),
        ("lr=", 2, "SETTING=VALUE"),
        ("optimizer.betas=[0.9,", 2, "not JSON"),
        ("lr=0,1", 1, "lr"),
        ("lr=NaN", 1, "finite"),
        ("lr=-1", 1, "lr"),
        ("optimizer.momentun=1", 1, "momentum"),
        ("key=1", 1, "not a setting"),
    ],
)
def test_a_bad_assignment_changes_nothing(run, session, assignment, status, reason):
    before = session.status()
    assert run("set", session.name, "clip.norm=1", assignment).refused(status, reason)
    assert session.status() == before


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:.17e}", " {:+.17E} "]))
def test_a_typed_number_is_that_number(value, form):
    assert assigned([f"lr={form.format(value)}"], {}, {}) == {"optimizer": {"lr": value}}


def test_fork_and_a_checkpoint_carry_the_state(run, client, session):
    session.step({"w": [2, 2]})  # w = [0, 1], and the momentum is [2, 2]
    assert run("fork", session.name, f"{session.name}/fork", "lr=2").status == 0
    assert client.session(f"{session.name}/fork").step({"w": [0, 0]})["w"].tolist() == [-2, -1]
    assert run("export", session.name, "run.safetensors").status == 0
    assert load_file("run.safetensors")["w"].tolist() == [0, 1]
    assert run("import", f"{session.name}/copy", "run.safetensors").status == 0
    assert client.session(f"{session.name}/copy").step({"w": [0, 0]})["w"].tolist() == [-0.5, 0.5]
    assert run("import", session.name, "run.safetensors").refused(4, "--if-exists=keep")
    assert run("fork", session.name, f"{session.name}/fork").refused(4, "--if-exists=keep")
    assert run("create", "other", "optimizer=sgd", "-m", "run.safetensors").refused(1, "gradwire import")


def test_export_overwrites_only_when_told(run, session):
    Path("mine").write_text("precious")
    assert run("export", session.name, "mine").refused(4, "--force")
    assert run("export", "no-such-session", "mine", "--force").refused(3, "no-such-session")
    assert run("export", session.name, ".", "--force").refused(1, "not a regular file")
    assert run("export", session.name, "nowhere/x").refused(1, "no folder nowhere")
    assert (os.listdir(), Path("mine").read_text()) == (["mine"], "precious")
    assert run("export", session.name, "mine", "--force").status == 0
    assert "w" in load_file("mine")


def test_rm(run, session):
    assert run("rm", session.name).refused(2, "--yes")
    assert run("rm", session.name, "mistyped", "--yes").refused(3, "mistyped")
    assert run("rm", session.name, session.name, "--yes").out == f"deleted {session.name}\n"
    with pytest.raises(gradwire.NotFound):
        session.status()


def on_a_terminal(server, *arguments, typed=b""):
    ours, theirs = pty.openpty()
    env = environment(GRADWIRE_URL=server.url, TERM="xterm")
    with subprocess.Popen(
        [*GRADWIRE, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=env
    ) as child:
        os.close(theirs)
        os.write(ours, typed)
        shown = b""
        with suppress(OSError):  # how Linux tells that the other end has closed
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    return child.returncode, shown.decode()


def test_a_terminal_gets_a_question_and_a_progress_bar(server, client, name, tmp_path):
    save_file({"w": np.ones(1 << 20, np.float32)}, tmp_path / "model")
    status, shown = on_a_terminal(server, "create", name, "optimizer=sgd", "-m", tmp_path / "model")
    assert (status, "4.0/4.0 MiB" in shown) == (0, True)
    status, shown = on_a_terminal(server, "rm", name, typed=b"\n")
    assert (status, f"Delete '{name}'" in shown) == (1, True)
    assert client.session(name).status()
    assert on_a_terminal(server, "rm", name, typed=b"y\n")[0] == 0
    assert name not in [found["name"] for found in client.sessions(search=name)]


def test_tokens(run, server, client, name):
    client.create(name, federation={"quorum": 2}, parameters={"w": [1]})
    secret = run("token", name, "clinic").out.strip()
    other = run("token", name, "lab", "--expires-in-s", 600, "--json").json()
    listing = run("token", name).out
    assert ("clinic" in listing, other["id"] in listing, secret in listing) == (True, True, False)
    assert run("token", name, "--revoke").refused(2, "CLIENT")
    with server.client(api_key=secret) as participant:
        assert participant.session(name).submit(deltas={"w": [1]}, base_version=0).info["received"] == 1
        assert run("token", name, "clinic", "--revoke").status == 0
        with pytest.raises(gradwire.Unauthorized):
            participant.session(name).status()
    assert run("token", name, "--revoke-id", other["id"]).status == 0
    assert run("token", name, "--json").json() == []


def test_every_file_that_is_given_counts(run, client, name):
    for shard in "ab":
        save_file({shard: np.ones(2)}, shard)
    Path("rule.json").write_text('{"optimizer": {"name": "sgd"}}')
    Path("clip.json").write_text('{"clip": {"norm": 2}}')
    Path("other.json").write_text('{"clip": {"norm": 3}}')
    Path("again").write_bytes(Path("a").read_bytes())
    assert run("create", name, "optimizer=sgd", "-m", "a", "-m", "again").refused(
        1, "both hold the tensor 'a'"
    )
    assert run("create", name, "-s", "clip.json", "-s", "other.json").refused(1, "sets clip")

    status = run("create", name, "-s", "rule.json", "-s", "clip.json", "-m", "a", "-m", "b", "--json").json()

    assert (list(status["tensors"]), status["optimizer"], status["settings"]["clip"]["norm"]) == (
        ["a", "b"],
        "sgd",
        2,
    )


def test_every_token_that_is_named_is_revoked(run, session):
    first, second, third = (session.create_token(client)["id"] for client in "abc")
    assert run("token", session.name, "--revoke-id", first, "--revoke-id", second).status == 0
    assert [token["id"] for token in session.tokens()] == [third]


def test_versions_are_kept_listed_forked_exported_and_rewound(run, client, name):
    session = client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters={"w": [0.0]})
    session.step({"w": [-1.0]})
    run("keep", name, "best")
    session.step({"w": [-1.0]})
    assert run("rewind", name, "0").refused(3, "not kept")
    assert [label["label"] for label in run("versions", name, "--json").json()["labels"]] == ["best"]
    run("fork", name, f"{name}-fork", "--version", "best")
    run("export", name, "best.safetensors", "--version", "1")
    assert client.session(f"{name}-fork").parameters()["w"] == load_file("best.safetensors")["w"] == [1]
    run("rewind", name, "best")
    assert session.parameters()["w"] == [1]
    run("rewind", name, "before-rewind-2")
    run("forget", name, "best")
    assert (session.parameters()["w"], session.versions()["versions"]) == ([2], [2, 3, 4])


def test_a_rate_that_a_script_owns_is_scaled(run, client, name):
    session = client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters={"w": [0.0]})
    session.step({"w": [0.0]}, optimizer={"lr": 0.5})
    for _ in range(2):
        assert "lr_scale becomes 0.2" in run("set", name, "lr=0.1").err
    assert session.step({"w": [0.0]}, optimizer={"lr": 0.25}).info["lr"] == 0.05


def test_rm_takes_patterns_but_a_name_is_only_itself(run, client, name):
    for end in ("a", "b", "[ab]", "kept"):
        client.create(f"{name}-{end}", optimizer="sgd")

    def left():
        return [each["name"].removeprefix(f"{name}-") for each in client.sessions(search=f"{name}-")]

    assert run("rm", "-y", f"{name}-?", f"{name}-x*").refused(3, "no session")
    run("rm", "-y", f"{name}-[ab]")
    assert left() == ["a", "b", "kept"]
    run("rm", "-y", f"{name}-?")
    assert left() == ["kept"]
