"""What one service process shares between its requests."""

import asyncio

from gradwire_service.config import Config
from gradwire_service.http.budget import Budget
from gradwire_workers.fleet import Fleet

_MOST_EXPORTS = 4


class Context:
    def __init__(self, config: Config, fleet: Fleet) -> None:
        limits = config.limits
        self.config = config
        self.fleet = fleet
        self.memory = Budget(config.in_flight_bytes, "bytes in flight (--max-in-flight)", limits.queue_s)
        self.polls = Budget(limits.polls, "waiting polls (--max-polls)", limits.queue_s)
        # The size of a checkpoint is not known until it is made, so only a few are made at once.
        self.exports = asyncio.Semaphore(_MOST_EXPORTS)
