"""A managed Redis: a user with just the manual's commands, and an INFO with few fields."""

import re

import numpy as np
import pytest

from gradwire_workers.redis.node import Node
from gradwire_workers.runtime import machine
from tests.support.fleets import direct, synchronously
from tests.support.paths import ROOT
from tests.support.processes import Redis, Server, Worker, eventually


def manuals_rules():
    (command,) = re.findall(
        r"```\nACL SETUSER gradwire (.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL
    )
    return command.split()


def test_the_manuals_commands_are_all_that_the_source_names():
    source = "".join(path.read_text() for path in (ROOT / "workers/gradwire_workers").rglob("*.py"))
    others = {"sentinel", "role", "busy"}  # Those of Sentinel, and the first word of an error.
    sent = re.findall(r"""(?:\(\s*b?"|call\(')([A-Z]{3,})["']""", source)
    allowed = {rule[1:].partition("|")[0] for rule in manuals_rules() if rule.startswith("+")}
    assert {command.lower() for command in sent} - others <= allowed


def test_a_fleet_works_with_just_those_commands(tmp_path):
    with Redis(tmp_path / "redis") as redis, redis.client() as admin:
        admin.execute_command("ACL", "SETUSER", "gradwire", *manuals_rules())
        url = redis.url.replace("//", "//gradwire:PASSWORD@")
        flags = ["--blobs", tmp_path / "blobs", "--device", "numpy"]
        with (
            Worker(tmp_path / "worker.log", url, *flags),
            Server(tmp_path, "--redis-url", url, "--no-worker", *flags) as server,
            server.client() as client,
        ):
            ones = {"w": np.ones(300_000)}
            session = client.create("s", parameters=ones, federation={"quorum": 1}, keep={"every": 2})
            session.create_token("a")
            for version in range(30):
                session.submit(deltas=ones, client="a", base_version=version)
            eventually(lambda: session.versions()["bytes"])
            session.rewind(2)
            assert set(session.parameters()["w"]) == {3}
            session.revoke_tokens(client="a")
            session.backup(tmp_path / "backup")
            assert len(session.history()) == 32
            assert client.sessions() and client.storage() and client.workers()
            session.delete()
        assert admin.acl_log() == []


@synchronously
async def test_info_may_lack_any_field(tmp_path, monkeypatch):
    async def nothing(*_):
        return {}

    monkeypatch.setattr(Node, "info", nothing)
    with Redis(tmp_path) as redis:
        async with direct(redis.url) as caller:
            await caller.create("s")
            await caller.step("s")
            assert await caller.read("s") == 1
            assert (await caller.fleet.blobs.describe())["redis_free_bytes"] is None


@pytest.mark.parametrize(
    ("second", "first", "wanted"),
    [("max", None, None), (None, 2**63 - 4096, None), (None, 2**20, 2**20), (2**21, None, 2**21)],
)
def test_the_memory_limit_of_either_cgroup_version_is_read(tmp_path, monkeypatch, second, first, wanted):
    monkeypatch.setattr(machine, "_CGROUP_LIMITS", ())
    whole = machine.memory_bytes()
    paths = (tmp_path / "memory.max", tmp_path / "memory.limit_in_bytes")
    for path, limit in zip(paths, (second, first), strict=True):
        if limit:
            path.write_text(f"{limit}\n")
    monkeypatch.setattr(machine, "_CGROUP_LIMITS", paths)
    assert machine.memory_bytes() == (wanted or whole)
