"""What no one site can do to a study, or learn of the others, under the default settings."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire import errors


@pytest.fixture
def site(server):
    """A session as the holder of a client's token sees it."""
    with ExitStack() as stack:

        def connect(session, client):
            token = session.create_token(client)["token"]
            return stack.enter_context(server.client(api_key=token)).session(session.name)

        yield connect


def send(session, client, delta, **fields):
    return session.submit(deltas={"w": [delta]}, client=client, base_version=0, **fields)


@pytest.mark.parametrize(("aggregator", "honest"), [("krum", 4), ("bulyan", 6)])
def test_buffers_neither_hide_bad_weights_nor_ride_on_good_ones(federate, aggregator, honest):
    model = {"w": [0], "running_var": [1], "n": np.int64(0)}
    session = federate(model, quorum=honest + 1, aggregator=aggregator)
    # The first client has good weights and bad buffers, and the last has bad weights among usual buffers.
    variances = [1e9, *(100.0 * 2**i for i in range(honest - 1)), 150]
    counts = [2**60, *[7] * honest]
    for i, (variance, count) in enumerate(zip(variances, counts, strict=True)):
        sent = {"w": [9 if i == honest else 1], "running_var": [variance], "n": np.int64(count)}
        session.submit(parameters=sent, client=str(i), base_version=0, metrics={"loss": variance})
    assert dict(session.parameters()) == {"w": [1], "running_var": [np.median(variances)], "n": 7}
    assert session.history()[-1]["metrics"] == {"loss": np.median(variances)}


NAMES = ["a", "b", "running_mean", "n"]


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sets(st.sampled_from(NAMES), min_size=1), st.floats(0.1, 99)), min_size=1, max_size=4
    ),
    st.sampled_from(["mean", "median"]),
)
def test_a_tensor_that_a_client_leaves_out_counts_as_unchanged(client, sites, aggregator):
    base = {"a": 1.0, "b": 2.0, "running_mean": 3.0, "n": np.int64(4)}
    federation = {"quorum": len(sites), "aggregator": aggregator}
    session = client.create("partial", parameters=base, federation=federation, if_exists="replace")
    whole = []
    for i, (names, weight) in enumerate(sites):
        sent = {name: base[name] + 3 * i - 2 for name in names}
        session.submit(parameters=sent, client=str(i), base_version=0, weight=weight)
        whole.append(base | sent)
    result = session.parameters()
    weights = [weight for _, weight in sites]
    for name in NAMES[:3]:
        values = [model[name] for model in whole]
        expected = np.average(values, weights=weights) if aggregator == "mean" else np.median(values)
        assert result[name] == pytest.approx(expected)
    counts = sorted(model["n"] for model in whole)
    assert result["n"] == (counts[-1] if aggregator == "mean" else counts[len(counts) // 2])
    anyone_sent = set().union(*(names for names, _ in sites))
    left_out = {
        str(i): sorted(anyone_sent - names) for i, (names, _) in enumerate(sites) if anyone_sent - names
    }
    assert session.history()[-1].get("left_out", {}) == left_out


def test_a_token_sees_its_own_part_and_the_counts(federate, site):
    session = federate({"w": [0]}, quorum=3, cohort=["north", "south", "west"])
    north = site(session, "north")
    south = site(session, "south")
    send(north, None, 1, weight=73519)
    session.abandon_round()
    send(north, None, 1, weight=73519)
    session.set_cohort(["north", "south", "west"])
    seen = [south.status(), send(south, None, 1, weight=5).info, south.parameters().info, south.status()]
    with pytest.raises(errors.AlreadyContributed) as refusal:
        send(south, None, 1)
    text = json.dumps([seen, refusal.value.to_problem()])
    assert [word for word in ("north", "west", "73519.0") if word in text] == []
    open_round = seen[-1]["round"]
    assert (open_round["received"], open_round["quorum"], open_round["cohort"]) == (2, 3, ["south"])
    assert open_round["contributions"] == [{"client": "south", "weight": 5, "staleness": 0}]
    assert session.status()["round"]["clients"] == ["north", "south"]


@pytest.mark.parametrize(
    ("federation", "needed"),
    [
        ({"quorum": 9}, 2),
        ({}, 2),
        ({"quorum": 9, "min_clients": 1}, 1),
        ({"mode": "buffered"}, 2),
        ({"mode": "buffered", "cohort": ["0"]}, 1),
        ({"quorum": 4, "aggregator": "median"}, 3),
        ({"quorum": 8, "aggregator": "trimmed_mean"}, 5),
        ({"quorum": 2, "aggregator": "median"}, 2),
        ({"quorum": 9, "aggregator": "median", "cohort": list("01234")}, 3),
        ({"quorum": 6, "aggregator": "krum"}, 5),
    ],
)
def test_a_deadline_needs_enough_distinct_clients(federate, federation, needed):
    session = federate({"w": [0]}, deadline_s=1e-6, **federation)
    assert session.status()["round"]["min_clients"] == needed
    for i in range(needed - 1):
        send(session, str(i), 1)
    assert session.parameters().version == 0  # A read first closes a round that is due.
    send(session, str(needed - 1), 1)
    assert session.parameters().version == 1


@pytest.mark.parametrize(("quorum", "share"), [(4, 2), (5, 3)])
def test_one_token_fills_at_most_half_a_buffer(federate, site, quorum, share):
    session = federate({"w": [0]}, mode="buffered", quorum=quorum)
    one = site(session, "one")
    rounds = one.rounds("one", timeout_s=0.1)
    for _ in range(share):
        assert next(rounds).submit({"w": [0]})
    with pytest.raises(TimeoutError):
        next(rounds)
    with pytest.raises(errors.AlreadyContributed):
        send(site(session, "one"), None, 0)
    assert session.status()["round"]["received"] == share


@pytest.mark.parametrize(
    ("deltas", "trim", "expected"),
    [([1, 2, 1e9], 0.2, 2), ([-1e9, 1, 2, 1e9], 0.01, 1.5), ([1, 2, 6], 0, 3), ([1, 2], 0.4, 1.5)],
)
def test_a_trimmed_mean_of_three_or_more_drops_both_ends(federate, deltas, trim, expected):
    session = federate({"w": [0]}, quorum=len(deltas), aggregator={"name": "trimmed_mean", "trim": trim})
    for i, delta in enumerate(deltas):
        send(session, str(i), delta)
    assert session.parameters()["w"] == [expected]


@pytest.mark.parametrize("kind", ["parameters", "deltas", "gradients"])
@pytest.mark.parametrize(
    ("optimizer", "diverged"),
    [
        ({"name": "fedadam"}, np.float32(1e30)),
        ({"name": "fedavg"}, np.float32(1e30)),
        ({"name": "fedyogi"}, np.float64(1e200)),
        ({"name": "fedavg", "lr": 100}, np.float16(6e4)),
    ],
)
def test_a_diverged_client_is_refused_and_the_round_goes_on(federate, optimizer, diverged, kind):
    session = federate({"w": np.zeros(1, diverged.dtype)}, optimizer, quorum=2)
    send(session, "a", 1)
    with pytest.raises(errors.NotFinite, match=r"client 'x' has diverged.*'w'"):
        session.submit(**{kind: {"w": diverged[None]}}, client="x", base_version=0)
    assert send(session, "b", 1).version == 1


def test_large_weights_that_hardly_change_have_not_diverged(federate):
    model = {"w": np.float32([1e30]), "running_var": [1e305]}
    assert federate(model, quorum=1).submit(parameters=model, client="a", base_version=0).version == 1


@pytest.mark.parametrize("mode", ["rounds", "async"])
def test_a_model_that_came_from_a_client_has_no_epsilon(federate, mode):
    session = federate(None, mode=mode)
    session.submit(parameters={"w": [5]}, client="a", base_version=0)
    if mode == "rounds":
        session.abandon_round()
    private = {"mode": "rounds", "privacy": {"clip_norm": 1, "noise_multiplier": 1}}
    assert session.configure(federation=private)["privacy"]["epsilon"] is None


@pytest.mark.parametrize(("given", "alpha"), [({}, 0.1), ({"alpha": 0.6}, 0.6), ({"alpha": 0.3}, 0.3)])
def test_a_new_mode_keeps_choices_and_not_defaults(federate, client, name, given, alpha):
    session = federate({"w": [0]}, mode="async", **given)
    session.configure(optimizer={"lr": 0.5}, federation={"max_staleness": 3})
    for each in (client.restore(f"{name}-restored", session.checkpoint()), session):
        assert each.configure(federation={"mode": "elastic"})["settings"]["federation"]["alpha"] == alpha


def test_a_buffer_s_default_quorum_does_not_follow_into_rounds(federate):
    session = federate({"w": [0]}, mode="buffered")
    assert session.configure(federation={"mode": "rounds"})["round"]["quorum"] is None


@pytest.mark.parametrize(
    ("federation", "tensor"),
    [
        ({"quorum": 2, "aggregator": "median"}, "w"),
        ({"quorum": 5, "aggregator": {"name": "trimmed_mean", "trim": 0}}, "w"),
        ({"quorum": 2}, "running_var"),
    ],
)
def test_whatever_cannot_outvote_a_diverged_client_refuses_it(federate, federation, tensor):
    session = federate({"w": np.float32([0]), "running_var": np.float32([1])}, **federation)
    with pytest.raises(errors.NotFinite, match="diverged"):
        session.submit(parameters={tensor: [1e30]}, client="x", base_version=0)
