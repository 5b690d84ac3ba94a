"""`gradwire demo`: something to watch on a new server's dashboard."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import numpy as np

from gradwire.cli import bars, demo_studies, output
from gradwire.cli.spirals import Spirals, first_model
from gradwire.client import AsyncClient, AsyncSession
from gradwire.errors import Invalid, NotFound

_STEPS = 300
_ROUNDS = 20
_RACE: dict[str, dict[str, Any]] = {
    "adagrad": {"optimizer": {"name": "adagrad", "lr": 0.1}},
    "adam": {"optimizer": {"name": "adam", "lr": 0.06}, "schedule": {"name": "cosine", "steps": 400}},
    "lion": {"optimizer": {"name": "lion", "lr": 0.01}, "schedule": {"name": "cosine", "steps": 400}},
    "momentum": {"optimizer": {"name": "sgd", "lr": 0.15, "momentum": 0.9}},
    "rmsprop": {"optimizer": {"name": "rmsprop", "lr": 0.004}},
    "sgd": {"optimizer": {"name": "sgd", "lr": 0.2}},
}
_REWOUND = "rewound"
_SIGHTS = {
    _REWOUND: "A bad rate, and a rewind",
    "federated": "Rounds with a straggler",
    "private": "A privacy budget",
    "secure": "Secure aggregation",
}


async def run(url: str | None, seconds: float) -> None:
    rng = np.random.default_rng(0)
    model = first_model(rng)
    data = Spirals.draw(600, rng)
    studies = demo_studies.plan(_ROUNDS, max(seconds / _ROUNDS, 0.05), rng)
    # The racers are made last, since the dashboard's first page shows the newest sessions.
    settings: dict[str, dict[str, Any]] = {
        _REWOUND: {"optimizer": {"name": "adam", "lr": 0.03}, "keep": {"every": 50}},
        **{name: {"federation": study.federation, "keep": {"every": 5}} for name, study in studies.items()},
        **_RACE,
    }
    async with AsyncClient(url) as client:
        prefix = await _unused_prefix(client)
        sessions = {}
        for name, own in settings.items():
            try:
                sessions[name] = await client.create(prefix + name, parameters=model, **own)
            except Invalid as error:  # A budget needs the accountant, which a server may lack.
                output.note(f"leaving out {prefix}{name}: {error.detail}")
        _print_links(client.url, sessions)
        jobs = [
            *(_race(sessions[name], data, seconds) for name in _RACE),
            _spoil_and_rewind(sessions[_REWOUND], data, seconds),
            *(study.run(sessions[name], data) for name, study in studies.items() if name in sessions),
        ]
        await _with_progress(asyncio.gather(*map(_unless_deleted, jobs)), seconds)
        models = {each.name: await _unless_deleted(each.parameters()) for each in sessions.values()}
    results = {name: data.evaluate(last)[0] for name, last in sorted(models.items()) if last}
    print()
    output.table(
        ["SESSION", "LOSS", "ACCURACY"],
        ([name, f"{last['loss']:.4f}", f"{last['accuracy']:.3f}"] for name, last in results.items()),
    )


def _print_links(url: str, sessions: dict[str, AsyncSession]) -> None:
    print(f"{'Six optimizers':<26}{url}/")
    for name, sight in _SIGHTS.items():
        if name in sessions:
            print(f"{sight:<26}{url}/#{urlencode({'session': sessions[name].name})}", flush=True)


async def _with_progress(work: asyncio.Future[Any], seconds: float) -> None:
    total = math.ceil(seconds)
    with bars.counting("second") as progress:
        for second in range(total):
            progress(second, total)
            await asyncio.wait([work], timeout=1)
        await work


async def _unless_deleted[T](job: Awaitable[T]) -> T | None:
    """Trying the dashboard's Delete button on one session must not end the others."""
    with suppress(NotFound):
        return await job
    return None


async def _unused_prefix(client: AsyncClient) -> str:
    """Each run makes new sessions, so that none is ever overwritten."""
    taken = [session["name"] for session in await client.sessions(search="demo-")]
    prefixes = (f"demo-{run}-" for run in itertools.count(1))
    return next(prefix for prefix in prefixes if not any(name.startswith(prefix) for name in taken))


async def _race(session: AsyncSession, data: Spirals, seconds: float, share: float = 1) -> None:
    """Takes this share of the demo's steps, in as much of its time."""
    model = await session.parameters()
    start = time.monotonic()
    for step in range(1, round(share * _STEPS) + 1):
        metrics, gradients = data.evaluate(model)
        model = await session.step(gradients, metrics=metrics)
        await asyncio.sleep(start + seconds * step / _STEPS - time.monotonic())


async def _spoil_and_rewind(session: AsyncSession, data: Spirals, seconds: float) -> None:
    await _race(session, data, seconds, 0.4)
    await session.keep("good")
    await session.configure(lr_scale=1000)
    await _race(session, data, seconds, 0.15)
    await session.rewind("good")
    await session.configure(lr_scale=1)
    await _race(session, data, seconds, 0.45)
