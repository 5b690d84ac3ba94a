import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire.errors import Overloaded
from gradwire_service.http.budget import Budget, Hold


def test_waiters_are_served_oldest_first_as_they_fit():
    async def scene():
        budget = Budget(10, "units", 60)
        first, second, large, older, younger = (Hold(budget) for _ in range(5))
        await first.take(5)
        await second.take(5)
        tasks = [asyncio.create_task(hold.take(n)) for hold, n in ((large, 9), (older, 4), (younger, 4))]
        await asyncio.sleep(0)
        first.release()
        assert (large.amount, older.amount, younger.amount, budget.used) == (0, 4, 0, 9)
        for hold in (second, older, younger):
            hold.release()
        await asyncio.wait_for(tasks[0], 60)
        assert budget.used == large.amount == 9
        budget.queue_s = 0
        with pytest.raises(Overloaded, match="10 units"):
            await first.take(2)

    asyncio.run(scene())


@given(
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from(["take", "share", "release"]), st.integers(1, 9)))
)
def test_the_budget_is_what_is_held_with_shared_things_counted_once(actions):
    budget = Budget(16, "units", 0)
    things = [object() for _ in range(10)]
    holds = [Hold(budget) for _ in range(6)]
    taken = {}
    shared = {}
    for index, hold in enumerate(holds):
        hold.owner = [None, "a", "b"][index % 3]
    for index, action, amount in actions:
        hold = holds[index]
        if action == "release":
            hold.release()
            taken[index] = shared[index] = 0
        elif hold.is_sharing:
            continue
        elif action == "take" and hold.fits(amount):
            hold.force(amount)
            taken[index] = amount
        elif action == "share" and hold.share(things[amount], amount, forced=False):
            taken[index] = 0
            shared[index] = amount
        assert budget.used == sum(taken.values()) + sum(set(shared.values())) <= 16
    for hold in holds:
        hold.release()
    assert not (budget.used or budget.by_owner or budget.readers)
