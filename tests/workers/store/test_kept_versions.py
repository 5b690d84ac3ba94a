"""Kept versions on every store, against a model in plain Python: through snapshots, splits and reloads."""

import asyncio
import random

import numpy as np
import pytest

from gradwire import codec, errors
from gradwire_workers.engine import tidier
from gradwire_workers.redis import keys
from gradwire_workers.store.blobs import ledger
from tests.support.fleets import direct, streams, synchronously, value

SIZE = 300_000  # Large enough for every store.
STATE_BYTES = 2 * 4 * SIZE


class Model:
    """SGD with a momentum of a half, whose values are exact in float32 for small whole gradients."""

    def __init__(self):
        self.states = [(np.float32(0), np.float32(0), 0)]
        self.labels = {}
        self.keep = {}
        self.kept = {0}
        self.by_setting = set()

    @property
    def version(self):
        return len(self.states) - 1

    def add(self, state):
        self.by_setting.add(self.version)
        self.states.append(state)
        self.prune()

    def step(self, by):
        weight, momentum, steps = self.states[-1]
        momentum = np.float32(0.5) * momentum - np.float32(by)
        self.add((weight - momentum, momentum, steps + 1))

    def prune(self):
        last = self.keep.get("last", 0)
        every = self.keep.get("every")
        self.by_setting = {
            v for v in self.by_setting if v >= self.version - last or (every and v % every == 0)
        }
        self.kept = self.by_setting | set(self.labels.values()) | {self.version}


async def create(caller, **settings):
    settings["optimizer"] = {"name": "sgd", "lr": 1.0, "momentum": 0.5}
    await caller.call("create", "s", settings, {"w": np.zeros(SIZE, np.float32)})


def engine_of(caller):
    return getattr(caller, "workers", [caller.fleet])[0]._engine


async def settle(caller):
    engine = engine_of(caller)
    for verb in ("compact", "tidy", "tidy"):
        await caller.call(verb, "s")
        await engine._snapshots.tasks.close(60)
        await engine._tidier.tasks.close(60)


async def stored_bodies(caller, redis):
    await caller.fleet.blobs.tasks.close(60)
    if outside := caller.fleet.blobs.outside:
        return len(list(filter(ledger.is_id, await outside.listing())))
    return len({key.split(":")[-2] for key in redis.all_keys() if keys.CHUNK in key})


async def assert_matches(caller, model):
    assert (await caller.call("versions", "s")).fields["versions"] == sorted(model.kept)
    for version in model.kept:
        fields, tensors = codec.decode((await caller.call("checkpoint", "s", version=version)).body)
        weight, momentum, steps = model.states[version]
        assert (fields["version"], fields["step"]) == (version, steps)
        assert (tensors["w"] == weight).all()
        assert (tensors.get("@state/momentum_buffer/w", 0) == momentum).all()


@synchronously
async def test_random_use_keeps_just_what_the_model_keeps(redis, blobs, monkeypatch):
    rng = random.Random(blobs[0])
    model = Model()
    async with (streams if blobs == "redis" else direct)(redis.url, blobs=blobs) as caller:
        await create(caller)
        for turn in range(45 if blobs.startswith("s3") else 120):
            action = rng.choices(
                ["step", "label", "let go", "keep", "rewind", "compact", "settle", "reload"],
                [20, 3, 2, 2, 2, 2, 1, 1],
            )[0]
            label = rng.choice("abc")
            version = rng.choice(sorted(model.kept))
            if action == "step":
                await caller.step("s", SIZE, by=turn)
                model.step(turn)
            elif action == "label":
                await caller.call("keep", "s", {"version": version, "extra": {"at": version}}, label=label)
                model.labels[label] = version
            elif action == "let go" and label in model.labels:
                await caller.call("let_go", "s", label=label)
                del model.labels[label]
            elif action == "keep":
                settings = [{}, {"last": 2}, {"every": 4}, {"last": 5, "every": 6}]
                model.keep = rng.choice([setting for setting in settings if setting != model.keep])
                model.by_setting = model.kept - {model.version}
                await caller.call("configure", "s", {"keep": model.keep})
            elif action == "rewind":
                await caller.call("rewind", "s", {"version": version})
                model.add(model.states[version])
            elif action == "compact":
                await caller.call("compact", "s")
            elif action == "settle":
                with monkeypatch.context() as patch:
                    patch.setattr(tidier, "SETTLE_S", -1)
                    await settle(caller)
            elif action == "reload":
                engine_of(caller)._cache.drop("s")
            model.prune()
            if turn % 15 == 14:
                await assert_matches(caller, model)
        for label, version in model.labels.items():
            assert (await caller.call("label", "s", label=label)).fields["extra"] == {"at": version}
        for version in set(range(model.version)) - model.kept:
            with pytest.raises(errors.Gone):
                await caller.call("read", "s", version=version)

        backup = (await caller.call("backup", "s", fields={"most_bytes": 1 << 30})).body
        await caller.call("delete", "s")
        assert await stored_bodies(caller, redis) == 0
        await caller.call("restore_backup", "s", *codec.decode(backup))
        await assert_matches(caller, model)


@synchronously
async def test_a_kept_version_costs_nothing_at_first_then_one_state_and_then_nothing(
    redis, blobs, monkeypatch
):
    monkeypatch.setattr(tidier, "SETTLE_S", -1)
    async with direct(redis.url, blobs=blobs) as caller:
        await create(caller)
        for _ in range(3):
            await caller.step("s", SIZE)
        before = await stored_bodies(caller, redis)
        await caller.call("keep", "s", {}, label="best")
        assert await stored_bodies(caller, redis) == before
        for _ in range(3):
            await caller.step("s", SIZE)
        await settle(caller)
        assert await stored_bodies(caller, redis) == 2
        assert STATE_BYTES <= (await caller.call("versions", "s")).fields["bytes"] < STATE_BYTES + 1000
        assert value(await caller.call("read", "s", version="best")) == 1 + 1.5 + 1.75

        await caller.call("let_go", "s", label="best")
        async with asyncio.timeout(60):  # The patrol does it.
            while await stored_bodies(caller, redis) > 1:
                await asyncio.sleep(0.05)
        assert not [key for key in redis.all_keys() if keys.SEGMENT in key]


@synchronously
async def test_a_kept_round_holds_no_contribution(redis):
    secret = np.full(SIZE, 0.123, np.float32)
    async with direct(redis.url) as caller:
        settings = {"federation": {"quorum": 2}, "keep": {"last": 2}}
        await caller.call("create", "s", settings, {"w": np.zeros(SIZE, np.float32)})
        for version in range(2):
            for client, delta in (("a", secret), ("b", 2 - secret)):
                await caller.call(
                    "contribute", "s", {"client": client, "base_version": version}, {"@deltas/w": delta}
                )
        await settle(caller)
        assert [value(await caller.call("read", "s", version=v)) for v in (0, 1, 2)] == pytest.approx(
            [0, 1, 2]
        )
        with redis.nodes[0].client() as raw:
            chunks = [raw.get(key) for key in redis.all_keys() if keys.CHUNK in key]
        assert chunks
        assert not any(secret[:4].tobytes() in chunk for chunk in chunks)


@synchronously
async def test_a_damaged_kept_version_is_named_and_spares_the_session(redis, monkeypatch):
    monkeypatch.setattr(tidier, "SETTLE_S", -1)
    async with direct(redis.url) as caller:
        await create(caller, keep={"last": 1})
        await caller.step("s", SIZE)
        await settle(caller)
        (records,) = [key for key in redis.all_keys() if keys.SEGMENT in key and "blobs" not in key]
        redis.ask(redis.master_of(records), "DEL", records)
        for verb, options in (("read", {"version": 0}), ("rewind", {"body": {"version": 0}})):
            with pytest.raises(errors.Damaged, match="kept version 0"):
                await caller.call(verb, "s", **options)
        assert await caller.read("s") == 1
