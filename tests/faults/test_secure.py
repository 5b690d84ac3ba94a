"""Secure rounds under crashes, and what they leave in storage."""

import struct
from base64 import b64decode, b64encode

import httpx
import numpy as np
import pytest

import gradwire
from gradwire.secure import shamir
from tests.faults.rig import Rig
from tests.support.processes import Server, eventually
from tests.support.secure import PHASES, OverHttp, Sites
from tests.support.topologies import Standalone

PATIENT = {"quorum": 4, "secure": {"phase_s": 600}}


class Persistent(OverHttp):
    """Repeats each request until the fleet is back."""

    def _retried(self, request, *arguments, **options):
        def attempt():
            try:
                return request(*arguments, **options)
            except httpx.TransportError, gradwire.Unavailable:
                return None

        return eventually(attempt)

    def status(self):
        return self._retried(super().status)

    def view(self, client):
        return self._retried(super().view, client)

    def send(self, *arguments, **options):
        return self._retried(super().send, *arguments, **options)


def updates(size):
    rng = np.random.default_rng(0)
    return {client: ({"w": rng.normal(size=size)}, float(rng.uniform(100, 1000))) for client in "abcd"}


def mean_of(given, clients):
    return np.average([given[c][0]["w"] for c in clients], 0, [given[c][1] for c in clients])


@pytest.mark.parametrize("victim", ["api", "worker", "redis"])
def test_a_round_ends_with_the_right_mean_after_a_kill_in_each_phase(tmp_path, victim):
    given = updates(20_000)
    with (
        Standalone(tmp_path / "redis") as redis,
        Rig(tmp_path, redis, apis=1, workers=1, blobs=tmp_path / "blobs") as rig,
        rig.apis[0].client() as client,
        rig.apis[0].http() as http,
    ):
        session = client.create("s", parameters={"w": np.zeros(20_000)}, federation=PATIENT)
        sites = Sites(Persistent(http, "s"), given)
        process = {"api": rig.apis[0], "worker": rig.workers[0], "redis": redis.nodes[0]}[victim]
        for phase in PHASES:
            message = sites.message(phase, "a")
            sites.send(phase, "a", *message)
            process.kill()
            process.start()
            assert sites.send(phase, "a", *message)["replayed"]
            if phase == "update":
                sites.send("leave", "d", {})
            sites.run(phase, without=["a"])
        np.testing.assert_allclose(session.parameters(after=0)["w"], mean_of(given, "abc"), atol=1e-9)


def test_storage_holds_no_update_or_weight_and_no_site_s_two_secrets(tmp_path):
    given = updates(20_000)
    with Server(tmp_path, "--log-level", "debug") as server, server.client() as client, server.http() as http:
        session = client.create("s", parameters={"w": np.zeros(20_000)}, federation=PATIENT)
        sites = Sites(OverHttp(http, "s"), given)
        sites.run("keys", "shares")
        sites.run("update", without=["d"])
        late = sites.message("update", "d")
        session.backup(tmp_path / "open.backup")
        session.close_round()
        with pytest.raises(gradwire.Stale):
            sites.send("update", "d", *late)
        sites.run("unmask")
        session.backup(tmp_path / "closed.backup")
        np.testing.assert_allclose(session.parameters()["w"], mean_of(given, "abc"), atol=1e-9)
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        restored = client.restore_backup("copy", tmp_path / "open.backup").status()["round"]
        assert (restored["received"], restored["secure"]["members"]) == (0, [])

    def is_stored(raw):
        return raw in stored or b64encode(raw) in stored

    for site, (deltas, weight) in given.items():
        start = deltas["w"][:4]
        plain = sites.plain(site, 4)
        forms = [start, start.astype("f4"), start * weight, plain[:4], plain[-2:-1]]
        assert not any(is_stored(form.tobytes()) for form in forms)
        assert not any(is_stored(form) for form in (struct.pack(">d", weight), repr(weight).encode()))
        member = sites.members[site]
        assert is_stored(b64decode(member.keys()["mask_key"]))  # So this search does see the log.
        assert not any(map(is_stored, (member._seed, member._mask_secret)))
        # What the shares in storage give: the seed of a survivor, or the key of one who dropped out.
        held = [sites.members[holder]._held[site] for holder in given]
        found = [
            {x: pair[kind] for x, pair in enumerate(held, 1) if is_stored(pair[kind])} for kind in (0, 1)
        ]
        seed_shares, key_shares = found
        if site == "d":
            assert (seed_shares, shamir.combine(key_shares)) == ({}, member._mask_secret)
        else:
            assert (shamir.combine(seed_shares), key_shares) == (member._seed, {})
