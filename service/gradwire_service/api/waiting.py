"""Long polls."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pydantic import Field

from gradwire_service.http.budget import Hold
from gradwire_service.http.request import HttpRequest
from gradwire_workers.runtime.schema import Model

_LONGEST_WAIT_S = 300


class ForTurn(Model):
    turn: str | None = Field(None, max_length=64, description="Wait until the session's `turn` is another.")
    wait: float = Field(30, ge=0, description=f"The most seconds to wait; cut to {_LONGEST_WAIT_S}.")


async def poll[T](request: HttpRequest, wait_s: float, wait: Callable[[float], Awaitable[T]]) -> T | None:
    """Holds one of the places for polls, until the wait ends or the client hangs up."""
    place = Hold(request.context.polls)
    place.owner = request.participant
    hung_up = asyncio.create_task(request.until_disconnected())
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as patience:

                def give_up(_: object) -> None:
                    with suppress(RuntimeError):  # The wait has ended by itself.
                        patience.reschedule(0)

                hung_up.add_done_callback(give_up)
                await place.take(1 if wait_s else 0)
                return await wait(min(wait_s, _LONGEST_WAIT_S))
        return None
    finally:
        hung_up.cancel()
        place.release()


async def past_turn(request: HttpRequest, query: ForTurn) -> bool:
    """False if the query names a turn, and the session stayed at it."""
    turn = query.turn
    reads = request.fleet.reads
    if turn is None:
        return True
    return bool(await poll(request, query.wait, lambda s: reads.past_turn(request.session_name, turn, s)))
