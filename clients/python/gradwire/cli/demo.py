"""`gradwire demo`: something to watch on a new server's dashboard."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlencode

import numpy as np

from gradwire.cli import output
from gradwire.cli.spirals import Spirals, first_model
from gradwire.client import AsyncClient, AsyncSession
from gradwire.dtypes import Tensor
from gradwire.errors import NotFound

T = TypeVar("T")

_STEPS = 300
_ROUNDS = 20
_LOCAL_STEPS = 20
_RACE: dict[str, dict[str, Any]] = {
    "adagrad": {"optimizer": {"name": "adagrad", "lr": 0.1}},
    "adam": {"optimizer": {"name": "adam", "lr": 0.06}, "schedule": {"name": "cosine", "steps": 400}},
    "lion": {"optimizer": {"name": "lion", "lr": 0.01}, "schedule": {"name": "cosine", "steps": 400}},
    "momentum": {"optimizer": {"name": "sgd", "lr": 0.15, "momentum": 0.9}},
    "rmsprop": {"optimizer": {"name": "rmsprop", "lr": 0.004}},
    "sgd": {"optimizer": {"name": "sgd", "lr": 0.2}},
}
# Each client's training time, as a share of a round.
_STRAGGLER = "straggler"
_CLIENTS = {"east": 0.1, "north": 0.2, "south": 0.35, "west": 0.5, _STRAGGLER: 0.85}


async def run(url: str | None, seconds: float) -> None:
    rng = np.random.default_rng(0)
    model = first_model(rng)
    data = Spirals.draw(600, rng)
    round_s = max(seconds / _ROUNDS, 0.05)
    federation = {"cohort": list(_CLIENTS), "min_clients": len(_CLIENTS) - 1, "deadline_s": round_s}
    async with AsyncClient(url) as client:
        prefix = await _unused_prefix(client)
        *racers, shared = sessions = [
            await client.create(prefix + name, parameters=model, **settings)
            for name, settings in {**_RACE, "federated": {"federation": federation}}.items()
        ]
        print(f"Watch the optimizers at  {client.url}/")
        print(f"and the federated run at {client.url}/#{urlencode({'session': shared.name})}", flush=True)
        shards = [Spirals.draw(int(rng.integers(100, 300)), rng, rng.dirichlet([3, 3, 3])) for _ in _CLIENTS]
        jobs = [
            *(_race(session, data, seconds) for session in racers),
            *(_take_part(shared, name, shard, round_s) for name, shard in zip(_CLIENTS, shards, strict=True)),
            _evaluate(shared, data),
        ]
        await asyncio.gather(*map(_unless_deleted, jobs))
        models = {session.name: await _unless_deleted(session.parameters()) for session in sessions}
    results = {name: data.evaluate(last)[0] for name, last in models.items() if last}
    print()
    output.table(
        ["SESSION", "LOSS", "ACCURACY"],
        ([name, f"{last['loss']:.4f}", f"{last['accuracy']:.3f}"] for name, last in results.items()),
    )


async def _unless_deleted(job: Awaitable[T]) -> T | None:
    """Trying the dashboard's Delete button on one session must not end the others."""
    with suppress(NotFound):
        return await job
    return None


async def _unused_prefix(client: AsyncClient) -> str:
    """Each run makes new sessions, so that none is ever overwritten."""
    taken = [session["name"] for session in await client.sessions(search="demo-")]
    prefixes = (f"demo-{run}-" for run in itertools.count(1))
    return next(prefix for prefix in prefixes if not any(name.startswith(prefix) for name in taken))


async def _race(session: AsyncSession, data: Spirals, seconds: float) -> None:
    model = await session.parameters()
    start = time.monotonic()
    for step in range(1, _STEPS + 1):
        metrics, gradients = data.evaluate(model)
        model = await session.step(gradients, metrics=metrics)
        await asyncio.sleep(start + seconds * step / _STEPS - time.monotonic())


async def _take_part(session: AsyncSession, name: str, shard: Spirals, round_s: float) -> None:
    async for turn in session.rounds(name, until_version=_ROUNDS):
        if name == _STRAGGLER and turn.version % 3:
            # It is slow at best, and misses two rounds in three. The deadline closes those.
            await session.parameters(after=turn.version)
        else:
            trained = _train(turn.parameters, shard)
            await asyncio.sleep(_CLIENTS[name] * round_s)
            await turn.submit(trained, weight=len(shard.labels))


def _train(model: Mapping[str, Tensor], shard: Spirals) -> Mapping[str, Tensor]:
    for _ in range(_LOCAL_STEPS):
        gradients = shard.evaluate(model)[1]
        model = {name: tensor - 0.5 * gradients[name] for name, tensor in model.items()}
    return model


async def _evaluate(session: AsyncSession, data: Spirals) -> None:
    version = -1
    with output.counting("round") as progress:
        while version < _ROUNDS:
            model = await session.parameters(after=version)
            version = model.version
            await session.report(data.evaluate(model)[0], version=version)
            progress(version, _ROUNDS)
