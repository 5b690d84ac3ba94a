"""The demo's federated runs, with all their sites in this process."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire.cli.spirals import Spirals
from gradwire.client import AsyncSession
from gradwire.dtypes import Tensor

_STRAGGLER = "straggler"
# Each site's training time, as a share of a round.
_PACES = {"east": 0.1, "north": 0.2, "south": 0.35, "west": 0.5}
_PHONES = 30


@dataclass(frozen=True)
class Site:
    name: str
    shard: Spirals
    training_s: float

    async def take_part(self, session: AsyncSession, rounds: int) -> None:
        async for turn in session.rounds(self.name, until_version=rounds):
            await turn.report(self.shard.evaluate(turn.parameters)[0], weight=len(self.shard.labels))
            trained = self._train(turn.parameters, turn.config["local_steps"])
            await asyncio.sleep(self.training_s)
            if self.name == _STRAGGLER and turn.version % 3:
                # It is slow at best, and too late for two rounds in three. The deadline closes those.
                await session.parameters(after=turn.version)
            await turn.submit(trained, weight=len(self.shard.labels))

    def _train(self, model: Mapping[str, Tensor], steps: int) -> Mapping[str, Tensor]:
        for _ in range(steps):
            gradients = self.shard.evaluate(model)[1]
            model = {name: tensor - 0.5 * gradients[name] for name, tensor in model.items()}
        return model


@dataclass(frozen=True)
class Study:
    federation: dict[str, Any]
    sites: list[Site]
    rounds: int

    async def run(self, session: AsyncSession, data: Spirals) -> None:
        """The sites train, and the owner scores each version on data of its own."""
        sites = asyncio.gather(*(site.take_part(session, self.rounds) for site in self.sites))
        scoring = asyncio.create_task(_score_each_version(session, data))
        try:
            await sites
        finally:
            scoring.cancel()
            await asyncio.gather(scoring, return_exceptions=True)
        await _score(session, data, after=-1)


async def _score(session: AsyncSession, data: Spirals, after: int) -> int:
    model = await session.parameters(after=after)
    await session.report(data.evaluate(model)[0], version=model.version)
    return model.version


async def _score_each_version(session: AsyncSession, data: Spirals) -> None:
    version = -1
    while True:
        version = await _score(session, data, after=version)


def plan(rounds: int, round_s: float, rng: np.random.Generator) -> dict[str, Study]:
    def study(paces: dict[str, float], **federation: Any) -> Study:
        sites = [
            Site(
                name, Spirals.draw(int(rng.integers(100, 300)), rng, rng.dirichlet([3, 3, 3])), pace * round_s
            )
            for name, pace in paces.items()
        ]
        return Study({"cohort": list(paces), "config": {"local_steps": 20}, **federation}, sites, rounds)

    return {
        "federated": study(_PACES | {_STRAGGLER: 0.85}, min_clients=len(_PACES), deadline_s=round_s),
        "private": study(
            {f"phone-{number}": 0.7 * number / _PHONES for number in range(1, _PHONES + 1)},
            sample={"rate": 0.5},
            deadline_s=round_s,
            # This lasts just 20 rounds. Having the server find the noise would hold up the start.
            privacy={"clip_norm": 1, "noise_multiplier": 1.33, "max_epsilon": 10},
        ),
        "secure": study({name: 2 * pace for name, pace in _PACES.items()}, secure=True),
    }
