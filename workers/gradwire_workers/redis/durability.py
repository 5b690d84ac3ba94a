"""Connects to Redis, and refuses one that cannot keep the chosen level of durability."""

import asyncio
import time
from typing import Literal

from redis.exceptions import (
    AuthenticationError,
    BusyLoadingError,
    NoPermissionError,
    RedisError,
    ResponseError,
)

from gradwire.errors import Invalid, Unavailable
from gradwire_workers.redis.address import Address
from gradwire_workers.redis.link import Link
from gradwire_workers.redis.node import Node, Quorum

Durability = Literal["disk", "replica", "memory"]

_PATIENCE_S = 10.0
_FOR_DISK = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}


async def connect(url: str, durability: Durability, replicas: int | None = None) -> Link:
    """`replicas` is how many must confirm each write: by default, all that the poorest master has now."""
    link = Link(Address.parse(url))
    try:
        attached = await _check_masters(link, durability)
        await _choose_replicas(link, durability, replicas, attached)
    except BaseException:
        await link.close()
        raise
    return link


async def _choose_replicas(
    link: Link, durability: Durability, chosen: int | None, attached: list[int]
) -> None:
    where = f"Redis at {link.address.shown}"
    fewest = min(attached)
    if durability == "memory" and chosen:
        raise Invalid(
            "--durability memory waits for no replica; leave out --replicas, or choose another level"
        )
    if durability == "replica" and not (fewest and chosen != 0):
        raise Invalid(
            f"--durability replica needs a replica, and {where} has a master with {fewest} to wait for "
            f"{1 if chosen is None else chosen}; attach one with `replicaof`, or choose another level"
        )
    # Where a replica can be promoted, a write that only the master's disk holds can still be lost.
    failover = link.clustered or link.address.master is not None
    if chosen is not None:
        link.wait_for(Quorum(chosen, chosen))
    elif durability == "replica" or (durability == "disk" and failover):
        if not fewest and (any(attached) or await link.known_replicas()):
            raise Invalid(
                f"{where} has a master whose replicas are all away, and a later failover could lose "
                "acknowledged steps; bring one back, or give --replicas"
            )
        # Waiting for every replica stops a deposed master, since the promoted one no longer answers it.
        # The promoted master has one replica fewer, so it waits for one fewer, but never for none.
        link.wait_for(Quorum(fewest, max(fewest - 1, min(fewest, 1))))


async def _check_masters(link: Link, durability: Durability) -> list[int]:
    give_up = time.monotonic() + _PATIENCE_S
    while True:
        try:
            return [await _check(node, link, durability) for node in await link.masters()]
        except AuthenticationError:
            raise Invalid(f"Redis at {link.address.shown} refused the password, or needs one") from None
        except NoPermissionError as error:
            raise Invalid(
                f"Redis at {link.address.shown} refuses a command that gradwire needs: {error}"
            ) from None
        except BusyLoadingError:
            give_up = time.monotonic() + _PATIENCE_S  # Loading a long file is no failure, however slow.
        except (RedisError, OSError) as error:
            if time.monotonic() > give_up:
                raise Unavailable(f"cannot reach Redis at {link.address.shown}: {error}") from None
        await asyncio.sleep(0.02)


async def _check(node: Node, link: Link, durability: Durability) -> int:
    """Returns the number of replicas that the server has."""
    await node.ask("DBSIZE")  # refused until the data is loaded
    # A managed service may leave out any of these fields. Loading the scripts then tells if it is too old.
    info = await node.info("server", "memory", "replication")
    where = f"Redis at {link.address.shown}"
    if int(info.get("redis_version", "7").split(".")[0]) < 7:
        raise Invalid(f"{where} is version {info['redis_version']}; gradwire needs 7.0 or later")
    if info.get("role", "master") != "master":
        raise Invalid(f"{where} is a replica; give the address of its master")
    if info.get("maxmemory_policy", "").startswith("allkeys"):
        raise Invalid(
            f"{where} may evict sessions ({info['maxmemory_policy']}); set `maxmemory-policy noeviction`"
        )
    if durability == "disk":
        for name, wanted in _FOR_DISK.items():
            try:
                found = (await node.ask("CONFIG", "GET", name))[1].decode()
            except ResponseError, IndexError:
                raise Invalid(
                    f"{where} does not allow CONFIG GET, so `{name} {wanted}` cannot be confirmed; allow it, "
                    "or choose --durability replica or memory"
                ) from None
            if found != wanted:
                needed = ", ".join(f"`{name} {value}`" for name, value in _FOR_DISK.items())
                raise Invalid(
                    f"{where} has `{name} {found}`, and could lose acknowledged steps; set {needed}, "
                    "or choose --durability replica or memory"
                )
    await node.load_scripts()
    node.replication_id = info.get("master_replid", "")
    return int(info.get("connected_slaves", 0))
