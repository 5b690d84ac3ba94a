"""Redis URLs: `redis://`, `rediss://`, `unix://`, and `redis[s]+sentinel://HOST:PORT,.../MASTER`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from redis.asyncio.connection import Connection, parse_url
from redis.exceptions import RedisError

from gradwire.errors import Invalid

Endpoint = tuple[str, int]


@dataclass(frozen=True)
class Address:
    """`seeds` are the server, some nodes of a Cluster, or the Sentinels that know `master`."""

    shown: str  # with no password
    seeds: list[Endpoint]
    options: dict[str, Any] = field(repr=False)
    master: str | None = None
    sentinel_options: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, url: str) -> Address:
        try:
            return cls._parse(url.strip())
        except ValueError, KeyError:
            # The parser's own message may quote the password.
            raise Invalid(
                "the Redis URL looks like redis://:PASSWORD@HOST:PORT, rediss://..., unix:///PATH or "
                "redis+sentinel://HOST:PORT,HOST:PORT/MASTER, with special characters percent-encoded "
                "and only redis-py's connection options after a `?`"
            ) from None

    @classmethod
    def _parse(cls, url: str) -> Address:
        if url.startswith("unix://"):
            options: dict[str, Any] = _known(parse_url(url))
            return cls(f"unix://{options['path']}", [("", 0)], options)
        scheme, _, rest = url.partition("://")
        netloc = rest.partition("/")[0].partition("?")[0]
        parts = urlsplit(f"//host{rest[len(netloc) :]}")
        if "@" in parts.path:
            raise ValueError
        credentials, at, hosts = netloc.rpartition("@")
        base, sentinel, _ = scheme.partition("+sentinel")
        split = [urlsplit(f"//{host}") for host in hosts.split(",")]
        seeds = [(host.hostname or "localhost", host.port or (26379 if sentinel else 6379)) for host in split]
        master, _, database = parts.path[1:].partition("/") if sentinel else (None, "", parts.path[1:])
        if master == "":
            raise ValueError
        options = dict(parse_url(f"{base}://{credentials}{at}host/{database}?{parts.query}"))
        del options["host"]
        # Sentinels have credentials of their own, and share the TLS settings.
        own = {name: value for name, value in options.items() if name.startswith(("ssl", "connection_class"))}
        for name in ("username", "password"):
            if options.pop(f"sentinel_{name}", None):
                own[name] = parse_qs(parts.query)[f"sentinel_{name}"][0]
        return cls(f"{scheme}://{hosts}{parts.path}", seeds, _known(options), master and unquote(master), own)


def _known(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options, once redis-py has shown that it takes them all."""
    rest = dict(options)
    try:
        rest.pop("connection_class", Connection)(**rest)
    except TypeError, RedisError:
        raise ValueError from None
    return dict(options)
