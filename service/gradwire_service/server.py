"""Runs the service: binds the address, starts Redis and the fleet, serves, and drains on a signal."""

import asyncio
import ipaddress
import resource
import signal
import socket
import ssl
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import uvicorn

from gradwire.errors import Invalid
from gradwire_service import app
from gradwire_service.config import Config
from gradwire_service.http.context import Context
from gradwire_service.http.uvicorn_peer import SWEEP_S, Connections
from gradwire_service.redis_server import process
from gradwire_workers.fleet import Fleet, Options
from gradwire_workers.runtime import garbage
from gradwire_workers.runtime.tasks import Tasks

_DRAIN_S = 30
_OWN_FILES = 256  # descriptors that clients may not use up: Redis, logs, compiled kernels
_KEEP_ALIVE_S = 600  # far longer than clients keep a connection, so that none meets one as it closes


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again on leaving, before the snapshots are written


async def serve(config: Config, options: Options, data_folder: Path | None) -> None:
    """With no `options.redis_url`, it runs a Redis of its own in `data_folder`."""
    config.check()
    tls = _tls(config)
    config = _within_descriptors(config)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(config))
        lines = []
        if not options.redis_url:
            folder = (data_folder or process.default_folder()).expanduser()
            options = await _with_own_redis(stack, options, folder)
            lines = [f"data        {folder}"]
        fleet = await stack.enter_async_context(Fleet.open(options))
        context = Context(config, fleet)
        jobs = Tasks()
        stack.push_async_callback(jobs.close)
        connections = Connections(config.limits, context.memory)
        jobs.repeat("connections", connections.sweep, SWEEP_S)
        server = _Server(
            uvicorn.Config(
                app.build(context),
                http=connections.protocol,  # type: ignore[arg-type]
                interface="asgi3",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=_KEEP_ALIVE_S,
                timeout_graceful_shutdown=_DRAIN_S,
            )
        )
        server.config.load()
        server.config.ssl = tls

        def drain() -> None:
            server.force_exit = server.should_exit
            server.should_exit = True
            fleet.reads.end_waits()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, drain)
        garbage.take_over()
        listener.listen(4096)
        host, port = listener.getsockname()[:2]
        scheme = "https" if tls else "http"
        url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        if not tls and not ipaddress.ip_address(host).is_loopback:
            lines.append(
                "tls         off: keys and tensors travel in the clear without --tls-cert or a proxy"
            )
        print(f"gradwire is serving on {url}", *fleet.banner(), *lines, sep="\n  ", flush=True)
        await server.serve([listener])


async def _with_own_redis(stack: AsyncExitStack, options: Options, folder: Path) -> Options:
    if options.durability == "replica":
        raise Invalid("--durability replica needs --redis-url: the built-in Redis has no replica")
    persistent = options.durability == "disk"
    blobs = options.blobs or (str(folder / "blobs") if persistent else "redis")
    if not persistent and blobs != "redis":
        raise Invalid(
            "--durability memory empties the built-in Redis at each start, so --blobs must be redis"
        )
    url = await stack.enter_async_context(process.run(folder, persistent, holds_blobs=blobs == "redis"))
    # With a fixed id, a restart owns its sessions at once instead of waiting out the old heartbeat.
    options = replace(options, redis_url=url, blobs=blobs, process_id="local")
    return replace(options, redis_folder=folder / "redis") if persistent else options


def _tls(config: Config) -> ssl.SSLContext | None:
    if config.tls_cert is None:
        return None
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        tls.load_cert_chain(config.tls_cert, config.tls_key, password="")
    except OSError as error:
        raise Invalid(
            f"cannot load --tls-cert {config.tls_cert} with --tls-key {config.tls_key or config.tls_cert}: "
            f"{error.strerror}; they must be a PEM certificate and its key, with no passphrase"
        ) from None
    if config.tls_client_ca:
        tls.verify_mode = ssl.CERT_REQUIRED
        try:
            tls.load_verify_locations(config.tls_client_ca)
        except OSError as error:
            raise Invalid(
                f"cannot load --tls-client-ca {config.tls_client_ca}: {error.strerror}; "
                "it must hold PEM certificates"
            ) from None
    return tls


def _within_descriptors(config: Config) -> Config:
    """Raises the limit on open files, often 1,024, and lowers that on connections if it stays short."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, config.limits.connections + _OWN_FILES)
    files = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    most = min(config.limits.connections, max(files // 2, files - _OWN_FILES))
    return replace(config, limits=replace(config.limits, connections=most))


def _bind(config: Config) -> socket.socket:
    try:
        found = socket.getaddrinfo(
            config.host or None, config.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, _, _, _, address = min(found, key=lambda item: item[0])
        if config.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise Invalid(f"{config.host} is not a loopback address; set GRADWIRE_API_KEY to serve on it")
        listener = socket.socket(family, socket.SOCK_STREAM)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise Invalid(f"cannot listen on {config.host}:{config.port}: {error.strerror}") from None
    return listener
