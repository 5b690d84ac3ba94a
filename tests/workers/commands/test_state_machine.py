"""Deciding, applying and replaying, with no Redis."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire import errors
from gradwire_workers.commands import verbs
from gradwire_workers.session.effects.step import Step
from tests.support.machine import Machine, values

MOMENTUM = {"name": "sgd", "lr": 0.5, "momentum": 0.5}


def test_deciding_changes_nothing_until_the_effects_are_applied():
    machine = Machine({"w": [8]}, optimizer=MOMENTUM)
    _, decision = machine.decide("step", {"metrics": {"loss": 2}}, gradients={"w": [4]})
    assert (machine.session.version, machine.w) == (0, [8])
    assert (decision.session.version, [type(effect) for effect in decision.effects]) == (1, [Step])
    assert decision.history == {"step": 1, "lr": 0.5, "gradient_norm": 4, "metrics": {"loss": 2}}
    for _ in range(2):
        machine.write("step", gradients={"w": [4]})
    assert machine.w == [8 - 0.5 * 4 - 0.5 * 6]


@pytest.mark.parametrize(
    ("verb", "fields", "tensors", "error"),
    [
        ("step", {"base_version": 0}, {"gradients": {"w": [1]}}, errors.Stale),
        ("step", {"session_id": "another"}, {"gradients": {"w": [1]}}, errors.Stale),
        ("step", {}, {"gradients": {"w": [float("nan")]}, "parameters": {"w": [0]}}, errors.NotFinite),
        ("step", {}, {"gradients": {"v": [1]}}, errors.Invalid),
        ("set_parameters", {}, {"parameters": {"w": [1, 2]}}, errors.Invalid),
        ("configure", {"optimizer": {"name": "adam"}}, {}, errors.Invalid),
        ("report", {"metrics": {"loss": 1}, "version": 2}, {}, errors.Invalid),
        ("contribute", {"client": "a"}, {"deltas": {"w": [1]}}, errors.Conflict),
        ("create", {"optimizer": MOMENTUM}, {}, errors.AlreadyExists),
    ],
)
def test_a_refusal_comes_from_deciding_and_touches_no_array(verb, fields, tensors, error):
    machine = Machine({"w": [8]}, optimizer=MOMENTUM)
    machine.write("step", gradients={"w": [4]})
    with pytest.raises(error):
        machine.decide(verb, fields, **tensors)
    assert values(machine.arrays) == {"parameters": {"w": [6]}, "state": {"momentum_buffer/w": [4]}}


@pytest.mark.parametrize("loaded", [{"v": [[1], [2], [3]]}, {"w": [[1]]}])
def test_a_repeat_is_a_conflict_once_a_load_has_removed_what_it_stepped(loaded):
    machine = Machine({"w": [[1], [2], [3]]}, optimizer=MOMENTUM)
    repeat, _ = machine.decide("step", gradients={"w": [[4]]}, rows={"w": [2]})
    assert verbs.answer(machine.session, repeat, {"replayed": True}).status == 200
    machine.write("load", {"format": 2, "settings": {"optimizer": MOMENTUM}}, parameters=loaded)
    with pytest.raises(errors.Conflict, match="was applied"):
        verbs.answer(machine.session, repeat, {"replayed": True})


def test_a_deadline_makes_a_close_due_with_no_request():
    machine = Machine({"w": [0]}, federation={"quorum": 3, "deadline_s": 60})
    deadline = machine.contribute("a", [1]).deadline
    assert deadline == machine.session.round.opened + 60
    assert verbs.due(machine.session, deadline) is None  # One client is too few.
    machine.contribute("b", [3])
    assert verbs.due(machine.session, deadline - 1) is None
    machine.write(verbs.due(machine.session, deadline).verb)
    assert machine.w == [2]


NUMBERS = st.floats(-9, 9)
WRITES = st.one_of(
    st.tuples(st.just("step"), st.just({}), NUMBERS.map(lambda x: {"gradients": {"w": [x]}})),
    st.tuples(st.just("set_parameters"), st.just({}), NUMBERS.map(lambda x: {"parameters": {"w": [x]}})),
    st.tuples(st.just("configure"), st.floats(0, 1).map(lambda lr: {"optimizer": {"lr": lr}}), st.just({})),
    st.tuples(st.just("round"), st.just({"action": "abandon"}), st.just({})),
    st.tuples(
        st.just("contribute"),
        st.fixed_dictionaries({"client": st.sampled_from("abc"), "base_version": st.just(0)}),
        st.dictionaries(st.sampled_from("vw"), NUMBERS.map(lambda x: [x]), min_size=1).map(
            lambda d: {"deltas": d}
        ),
    ),
)


@given(st.sampled_from(["mean", "median"]), st.lists(WRITES, max_size=12))
def test_the_log_alone_gives_the_live_session(aggregator, writes):
    federation = {"mode": "buffered", "quorum": 3, "aggregator": aggregator}
    machine = Machine({"v": [0], "w": [0]}, optimizer={"name": "adam"}, federation=federation)
    for verb, fields, tensors in writes:
        try:
            machine.write(verb, fields, **tensors)
        except errors.AlreadyContributed:
            assert aggregator == "median"
    assert machine.replayed() == (machine.session, values(machine.arrays))
