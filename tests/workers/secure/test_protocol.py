"""The phases of a secure round, on the state machine: dropouts, cheats and malformed messages."""

import copy
import math
from base64 import b64decode, b64encode

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire import errors
from gradwire.secure import shamir
from tests.support.machine import Machine, values
from tests.support.secure import PHASES, OnMachine, Sites


def secure(count, size=2, **federation):
    return Machine({"w": np.zeros(size)}, federation={"quorum": count, "secure": True, **federation})


def sites_of(machine, count):
    """Client i adds i to each element."""
    size = len(machine.w)
    return Sites(OnMachine(machine), {f"c{i}": ({"w": np.full(size, i)}, 1) for i in range(count)})


def text(raw):
    return b64encode(raw).decode()


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([None] * 8 + list(PHASES)), min_size=3, max_size=9),
    st.integers(0, 2**32),
    st.sampled_from([1e-4, 1, 100]),
    st.sampled_from([1, 1e5]),
)
def test_the_result_is_the_plain_mean_of_those_who_stayed(leaves_at, seed, largest, heaviest):
    rng = np.random.default_rng(seed)
    count = len(leaves_at)
    deltas = rng.uniform(-largest, largest, (count, 50))
    weights = rng.uniform(1, heaviest, count)
    machine = secure(count, 50)
    sites = Sites(OnMachine(machine), {f"c{i}": ({"w": deltas[i]}, weights[i]) for i in range(count)})
    staying = {}
    for place, phase in enumerate(PHASES):
        staying[phase] = [i for i in range(count) if leaves_at[i] not in PHASES[: place + 1]]
        sites.run(phase, without=[f"c{i}" for i in range(count) if i not in staying[phase]])
        if sites.is_in(phase) and len(staying["keys"]) >= 3:
            machine.pass_deadline()

    if len(staying["unmask"]) >= max(3, math.ceil(2 * len(staying["keys"]) / 3)):
        expected = np.average(deltas[staying["update"]], 0, weights[staying["update"]])
        np.testing.assert_allclose(machine.w, expected, rtol=0, atol=1e-6 * largest)
        assert machine.session.version == 1
    else:
        assert (machine.session.version, machine.w) == (0, [0] * 50)
        assert (machine.session.abandoned is not None) == (len(staying["keys"]) >= 3)
    assert machine.replayed() == (machine.session, values(machine.arrays))


@pytest.mark.parametrize(("count", "given", "expected"), [(3, None, 3), (7, None, 5), (10, 3, 6), (10, 9, 9)])
def test_the_threshold_is_a_majority(count, given, expected):
    machine = secure(count, secure={"threshold": given})
    sites_of(machine, count).run("keys")
    assert machine.read("status")["round"]["secure"]["threshold"] == expected


def test_the_owner_closes_only_at_the_threshold_and_cannot_stop_the_unmasking():
    machine = secure(4)
    sites = sites_of(machine, 4)
    sites.run("keys", "shares")
    sites.run("update", without=["c0", "c1"])
    with pytest.raises(errors.Conflict, match="at least 3"):
        machine.write("round", {"action": "close"})
    late = sites.message("update", "c0")
    sites.send("update", "c1")
    machine.write("round", {"action": "close"})
    with pytest.raises(errors.Stale):
        sites.send("update", "c0", *late)
    with pytest.raises(errors.Conflict, match="being unmasked"):
        machine.write("round", {"action": "abandon"})
    sites.run("unmask")
    assert machine.w == [2, 2]


@pytest.mark.parametrize(
    ("verb", "fields", "tensors"),
    [
        ("set_parameters", {}, {"parameters": {"w": [5, 5]}}),
        ("configure", {"federation": {"secure": False}}, {}),
        ("configure", {"federation": None}, {}),
        ("round", {"cohort": ["c0", "c1", "x"]}, {}),
    ],
)
def test_a_change_before_any_update_starts_the_round_afresh(verb, fields, tensors):
    machine = secure(3)
    sites_of(machine, 3).run("keys", "shares")
    machine.write(verb, fields, **tensors)
    assert (machine.session.round.number, machine.session.secure_keys) == (2, {})


def test_a_site_refuses_to_expose_a_member():
    sites = sites_of(secure(5), 5)
    sites.run("keys", "shares", "update")
    member = sites.members["c0"]
    everyone = list(sites.members)
    with pytest.raises(errors.Forbidden, match="both shares"):
        member.reveal(everyone, ["c4"])
    with pytest.raises(errors.Forbidden, match="fewer survivors"):
        member.reveal(everyone[:3], everyone[3:])
    first = member.reveal(everyone, [])
    assert (list(first["seed_shares"]), first["key_shares"]) == (everyone, {})
    with pytest.raises(errors.Forbidden, match="two different lists"):
        member.reveal(everyone[:4], ["c4"])
    with pytest.raises(errors.Forbidden, match="same masks"):
        member.mask(np.zeros(4, np.uint64))


@pytest.mark.parametrize("threshold", [2, 3, 7])
def test_a_site_refuses_a_threshold_that_is_no_majority_of_the_members(threshold):
    sites = sites_of(secure(6), 6)
    sites.run("keys")
    with pytest.raises(errors.Forbidden, match="not safe"):
        sites.members["c0"].deal(sites.server.view("c0")["members"], threshold)


def first(shares):
    return next(iter(shares))


MALFORMED = [
    ("keys", lambda f, _: f.update(mask_key="no base64!"), "mask_key: it is not base64"),
    ("keys", lambda f, _: f.update(cipher_key=text(bytes(31))), "cipher_key: it has 31 bytes"),
    ("keys", lambda f, _: f.update(mask_key=text(bytes(32))), "mask_key is a point of small order"),
    ("keys", lambda f, _: f.update(mask_key=text(b"\xff" * 32)), "mask_key is not an X25519"),
    ("keys", lambda f, _: f.update(mask_key=f["cipher_key"]), "mask_key is in use"),
    ("keys", lambda f, _: f.pop("seed_digest"), "seed_digest"),
    ("shares", lambda f, _: f["shares"].pop("c2"), "shares lacks 'c2'"),
    ("shares", lambda f, _: f["shares"].update(x=f["shares"]["c0"]), "'x', who is no member"),
    ("shares", lambda f, _: f["shares"]["c1"].update(ciphertext=text(b"x")), "shares.c1.ciphertext"),
    ("update", lambda _, t: t["masked"].update(vector=np.zeros(3, np.uint64)), r"shape \[4\]"),
    ("update", lambda _, t: t["masked"].update(vector=np.zeros(4)), "a uint64 tensor"),
    ("update", lambda _, t: t.clear(), "masked must hold"),
    ("unmask", lambda f, _: f["seed_shares"].update(c1=text(bytes(33))), "for 'c1' another share"),
    ("unmask", lambda f, _: f["key_shares"].update(c1=f["seed_shares"]["c1"]), "'c1', whose key must stay"),
]


@pytest.mark.parametrize(("phase", "spoil", "message"), MALFORMED, ids=[row[2] for row in MALFORMED])
def test_a_malformed_message_is_refused_by_name_and_the_round_goes_on(phase, spoil, message):
    machine = secure(3)
    sites = sites_of(machine, 3)
    place = PHASES.index(phase)
    sites.run(*PHASES[:place])
    right = sites.message(phase, "c0")
    wrong = copy.deepcopy(right)
    spoil(*wrong)
    with pytest.raises(errors.Invalid, match=message):
        sites.send(phase, "c0", *wrong)
    sites.send(phase, "c0", *right)
    sites.run(phase, without=["c0"])
    sites.run(*PHASES[place + 1 :])
    assert machine.w == [1, 1]


def deal_another_secret(sites, cheat, monkeypatch):
    """Its shares open and fit their digests, but lie on other polynomials."""
    split = shamir.split
    with monkeypatch.context() as patch:
        patch.setattr(shamir, "split", lambda _, *rest: split(bytes(range(32)), *rest))
        sites.send("shares", cheat)
    sites.run("shares", without=[cheat])


def deal_noise(sites, cheat, _):
    fields, _ = sites.message("shares", cheat)
    for dealt in fields["shares"].values():
        dealt["ciphertext"] = text(b64decode(dealt["ciphertext"])[::-1])
    sites.send("shares", cheat, fields)
    sites.run("shares", without=[cheat])


@pytest.mark.parametrize("deal", [deal_another_secret, deal_noise])
@pytest.mark.parametrize("drops_out", [False, True])
def test_bad_shares_never_become_a_wrong_mean_and_name_their_dealer(deal, drops_out, monkeypatch):
    machine = secure(4)
    sites = sites_of(machine, 4)
    sites.run("keys")
    deal(sites, "c2", monkeypatch)
    if drops_out:
        sites.send("leave", "c2", {})
    sites.run("update", "unmask")
    assert (machine.session.version, machine.w) == (0, [0, 0])
    assert machine.session.abandoned.reason.endswith(": 'c2'")
    assert "c2" not in machine.read("status", site="c0")["round"]["last_abandoned"]["reason"]


def send_noise(sites, cheat):
    sites.run("shares")
    sites.send("update", cheat, {}, {"masked": {"vector": np.arange(4, dtype=np.uint64) * 10**18}})
    sites.run("update", without=[cheat])
    sites.send("unmask", cheat, {})


def withhold_shares(sites, cheat):
    """With only the threshold left, it makes an honest dealer look bad."""
    sites.run("shares", "update")
    fields, _ = sites.message("unmask", cheat)
    del fields["seed_shares"][first(fields["seed_shares"])]
    sites.send("unmask", cheat, fields)


def leave(sites, cheat):
    sites.send("leave", cheat, {})


@pytest.mark.parametrize("spoil", [send_noise, withhold_shares, leave])
@pytest.mark.parametrize("cheat", ["c0", "c3"])
def test_one_site_cannot_stall_the_session(spoil, cheat):
    """The cheat is always the first to send its keys, and a round has just three members."""
    machine = secure(3)
    for _ in range(8):
        sites = sites_of(machine, 4)
        sites.send("keys", cheat)
        sites.run("keys", without=[cheat])
        if sites.server.view(cheat)["is_member"]:
            spoil(sites, cheat)
        sites.run("shares", "update", "unmask", without=[cheat])
        if machine.session.version:
            break
    assert machine.session.abandoned is not None
    assert machine.w == pytest.approx([(6 - int(cheat[1])) / 3] * 2)


def test_the_server_holds_one_sum_however_many_sites_there_are():
    machine = secure(12, size=1000)
    sites = sites_of(machine, 12)
    sites.run("keys", "shares", "update")
    held = [
        array.nbytes
        for field in machine.arrays
        if field != "parameters"
        for array in machine.arrays[field].values()
    ]
    assert held == [8 * 1002]


@pytest.mark.parametrize(
    ("federation", "message"),
    [
        ({"quorum": 2}, "at least 3"),
        ({"quorum": 101}, "at most 100"),
        ({"quorum": 5, "aggregator": "median"}, "cannot be median"),
        ({"max_update_norm": 1}, "max_update_norm"),
        ({"max_weight": 1}, "max_weight"),
        ({"mode": "buffered"}, "setting of rounds"),
        ({"privacy": {"clip_norm": 1, "noise_multiplier": 1, "adaptive_clip": True}}, "adaptive_clip"),
        ({"quorum": 4, "secure": {"threshold": 5}}, "at least 5"),
    ],
)
def test_settings_that_cannot_be_secure_are_refused(federation, message):
    with pytest.raises(errors.Invalid, match=message):
        Machine({"w": [0]}, federation={"secure": True, **federation})
