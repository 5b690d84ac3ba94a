"""Labels, `keep`, rewinds, `lr_scale` and `ttl_s`, as a user meets them."""

import asyncio

import numpy as np
import pytest

import gradwire
from gradwire import codec
from tests.support.processes import eventually

SGD = {"name": "sgd", "lr": 1}
UP = {"w": [-1.0]}


@pytest.fixture
def session(client, name):
    return client.create(name, optimizer=SGD, parameters={"w": [0.0]}, keep={"last": 5}, max_staleness=9)


def weight(session, **options):
    return session.parameters(**options)["w"][0]


def test_a_label_carries_json_and_tensors_and_can_move(session, http):
    session.step(UP)
    tensors = {"mask": np.array([-np.inf, np.nan], "f2"), "seed": np.arange(3, dtype="u1")}
    assert session.keep("epoch-1", extra={"loss": [0.5], "note": None}, tensors=tensors) == 1
    session.step(UP)
    label = session.label("epoch-1")
    assert (label.version, label.extra) == (1, {"loss": [0.5], "note": None})
    assert {name: t.tobytes() for name, t in label.tensors.items()} == {
        n: t.tobytes() for n, t in tensors.items()
    }

    path = f"/v1/sessions/{session.name}/versions/epoch-1"
    assert http.put(path, json={"extra": {"a": 1}, "tensors": {"t": [1, 2]}}).json()["version"] == 2
    assert (
        http.get(path).json().items() >= {"version": 2, "extra": {"a": 1}, "tensors": {"t": [1, 2]}}.items()
    )
    session.keep("epoch-1", version=0)
    assert (session.label("epoch-1").extra, session.label("epoch-1").tensors) == ({}, {})
    session.forget("epoch-1")
    with pytest.raises(gradwire.NotFound):
        session.label("epoch-1")
    with pytest.raises(gradwire.Gone, match="no label"):
        session.parameters(version="epoch-1")


@pytest.mark.parametrize("label", ["12", "a b", "a/b", "-x", "x" * 101, "..", "٣"])
def test_a_label_is_a_plain_word_and_no_number(session, label):
    with pytest.raises(gradwire.Invalid, match="label"):
        session.keep(label)
    assert session.versions()["labels"] == []


def test_gone_names_the_nearest_and_a_setting_cannot_bring_a_version_back(client, name):
    session = client.create(name, optimizer=SGD, parameters={"w": [0.0]}, keep={"every": 4})
    for _ in range(10):
        session.step(UP)
    session.configure(keep={"every": 2, "last": 3})
    session.step(UP)
    assert session.versions()["versions"] == [0, 4, 8, 10, 11]
    for act in (
        session.rewind,
        lambda v: session.keep("x", version=v),
        lambda v: session.fork("never", version=v),
    ):
        with pytest.raises(gradwire.Gone) as refusal:
            act(6)
        assert refusal.value.extra["nearest"] == [4, 8]
    with pytest.raises(gradwire.Invalid, match="only at version 11"):
        session.parameters(version=12)


def test_a_version_with_no_parameters_is_not_kept(client, name):
    session = client.create(name, optimizer=SGD, keep={"last": 3})
    with pytest.raises(gradwire.Conflict, match="no parameters"):
        session.keep("empty")
    session.step(UP, parameters={"w": [0.0]})
    assert session.versions()["versions"] == [1]


def test_a_rewind_brings_back_the_schedule_and_leaves_the_settings(client, name):
    plateau = {"name": "plateau", "metric": "loss", "patience": 0, "rate": 0.5}
    session = client.create(name, optimizer=SGD, parameters={"w": [0.0]}, schedule=plateau, keep={"last": 9})
    rates = [session.step(UP, metrics={"loss": 1}).info["lr"] for _ in range(4)]
    assert rates == [1, 1, 0.5, 0.25]
    session.set_parameters({"late": [0.0]}, add=True, groups=[{"match": ["late"], "optimizer": {"lr": 3}}])
    session.configure(lr_scale=0.1)
    assert session.rewind(2) == 6
    stepped = session.step(UP)
    assert (stepped.info["lr"], stepped.info["step"], stepped["w"][0]) == (0.05, 3, 2.05)
    assert list(session.parameters()) == ["w"]


def test_only_the_writes_that_a_rewind_undid_say_so(session):
    for key in "abc":
        session.step(UP, key=key)
    session.configure(max_staleness=8, key="settings")
    assert session.rewind(1, key="back") == session.rewind(1, key="back") == 4
    assert session.step(UP, key="a").replayed
    assert session.configure(max_staleness=8, key="settings")["replayed"]
    for key in "bc":
        with pytest.raises(gradwire.Rewound):
            session.step(UP, key=key)
    for stale in (lambda: session.step(UP, base_version=3), lambda: session.rewind(1, base_version=3)):
        with pytest.raises(gradwire.Stale):
            stale()
    assert weight(session) == 1

    session.rewind(2)
    assert session.step(UP, key="b").replayed
    for undone in (lambda: session.step(UP, key="c"), lambda: session.rewind(1, key="back")):
        with pytest.raises(gradwire.Rewound):
            undone()
    assert weight(session) == 2


def test_a_rewind_abandons_the_round_and_spent_privacy_stays(client, name):
    federation = {"quorum": 2, "privacy": {"clip_norm": 9, "noise_multiplier": 1}}
    session = client.create(name, parameters={"w": [0.0]}, federation=federation, keep={"last": 3})
    site = gradwire.Client(client.url, api_key=session.create_token("a")["token"]).session(name)

    def contribute(who, version):
        return session.submit(deltas={"w": [1.0]}, client=who, base_version=version, key=f"{who}{version}")

    for who, version in (("a", 0), ("b", 0), ("a", 1)):
        contribute(who, version)
    with pytest.raises(gradwire.Forbidden):
        site.parameters(version=0)
    assert session.fork(f"{name}-fork", version=0).status()["privacy"]["rounds"] == 1
    session.rewind(0)
    status = session.status()
    assert (status["round"]["received"], status["privacy"]["rounds"], weight(session)) == (0, 1, 0)
    assert session.history()[-1]["abandoned"][0]["participants"] == ["a"]
    for who, version in (("a", 0), ("a", 1)):
        with pytest.raises(gradwire.Rewound):
            contribute(who, version)
    assert contribute("a", 2).info["received"] == 1


def test_an_elastic_client_goes_on_from_the_rewound_model(client, name):
    federation = {"mode": "elastic", "alpha": 0.5}
    session = client.create(name, parameters={"w": [0.0]}, federation=federation, keep={"every": 9})
    seen = []
    for turn in session.rounds("a", until_version=3):
        seen.append(turn.parameters["w"][0])
        if len(seen) == 2:
            session.rewind(0)
        turn.submit({"w": turn.parameters["w"] + 4})
    assert seen == [0, 2, 0]


def test_a_version_of_another_rule_can_be_forked_but_not_rewound_to(client, session):
    session.configure(optimizer={"momentum": 0.5})
    session.step(UP)
    session.load(
        client.create(f"{session.name}-adam", optimizer="adam", parameters={"w": [7.0]}).checkpoint()
    )
    with pytest.raises(gradwire.Conflict, match="another rule"):
        session.rewind(1)
    assert session.fork(f"{session.name}-fork", version=1).step(UP)["w"][0] == 2.5


def test_a_fork_s_key_covers_the_version_that_it_is_from(session):
    for _ in range(2):
        session.step(UP)
    name = f"{session.name}-fork"
    fork = session.fork(name, version=1, key="k")
    assert weight(session.fork(name, version=1, key="k")) == 1
    for other in (0, None):
        with pytest.raises(gradwire.KeyReused):
            session.fork(name, version=other, key="k")
    assert fork.events()[0]["forked_from"] == session.name


def test_labels_and_sessions_expire(client, name):
    session = client.create(name, optimizer=SGD, parameters={"w": [0.0]})
    session.keep("brief", ttl_s=0.2, extra={"a": 1})
    session.keep("lasting")
    session.step(UP)
    idle, spared, renewed = (session.fork(f"{name}-{n}", ttl_s=1) for n in ("idle", "spared", "renewed"))
    spared.configure(ttl_s=None)

    def names():
        renewed.step(UP)
        return {each["name"] for each in client.sessions(search=f"{name}-")}

    eventually(lambda: idle.name not in names())
    assert names() == {spared.name, renewed.name}
    assert [label["label"] for label in session.versions()["labels"]] == ["lasting"]


def test_a_backup_can_leave_out_what_only_the_setting_keeps(client, session, tmp_path):
    for _ in range(3):
        session.step(UP)
    session.keep("best", version=1)
    session.backup(tmp_path / "backup", labelled_only=True)
    restored = client.restore_backup(f"{session.name}-restored", tmp_path / "backup")
    assert restored.versions()["versions"] == [1, 3]
    assert weight(restored, version="best") == 1


def test_the_async_client_has_it_all(server, session):
    async def use():
        async with gradwire.AsyncClient(server.url) as client:
            same = client.session(session.name)
            await same.keep("start")
            await same.step(UP)
            await same.rewind("start")
            return await same.versions(), await same.checkpoint(version=1)

    versions, checkpoint = asyncio.run(use())
    assert (versions["versions"], codec.decode(checkpoint)[1]["w"][0]) == ([0, 1, 2], 1)
