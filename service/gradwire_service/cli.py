"""`gradwire serve`. The heavy imports wait until it runs, so that `--help` is quick."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradwire_service.limits import Limits
from gradwire_workers.runtime import flags, logs
from gradwire_workers.runtime.flags import flag

if TYPE_CHECKING:
    from gradwire_service.config import Config
    from gradwire_workers.fleet import Options


def _settings(
    host: Annotated[str, flag("host", "Any but a loopback address needs an API key.")] = "127.0.0.1",
    port: Annotated[int, flag("port", "0 picks a free one.", min=0, max=65535)] = 8750,
    api_key: Annotated[str | None, flag("api-key", "Prefer the variable: others can read flags.")] = None,
    tls_cert: Annotated[Path | None, flag("tls-cert", "A PEM certificate chain, to serve HTTPS.")] = None,
    tls_key: Annotated[Path | None, flag("tls-key", "Its private key, if in another file.")] = None,
    tls_client_ca: Annotated[
        Path | None,
        flag("tls-client-ca", "Admit only clients with a certificate from these PEM authorities."),
    ] = None,
    cors_origin: Annotated[
        list[str] | None, flag("cors-origin", "A web origin that may call the API. Repeat it, or use commas.")
    ] = None,
    data_dir: Annotated[
        Path | None, flag("data-dir", "For the built-in Redis. Default: ~/.local/share/gradwire.")
    ] = None,
    redis_url: Annotated[str | None, flag("redis-url", flags.REDIS_URL)] = None,
    blobs: flags.Blobs = None,
    durability: flags.Durability = flags.Level.disk,
    replicas: flags.Replicas = None,
    device: flags.Device = "auto",
    memory: flags.Memory = None,
    no_worker: Annotated[bool, flag("no-worker", "Leave the work to `gradwire worker` processes.")] = False,
    log_level: flags.LogLevel = flags.Verbosity.info,
    **limits: Any,
) -> tuple[Any, Any, Path | None]:
    """The `Config`, the `Options` and the data folder. Typer reads these annotations before any import."""
    from gradwire_service.config import Config
    from gradwire_workers.fleet import Options

    logs.configure(log_level)
    origins = tuple(
        origin.lower().rstrip("/") for origin in " ".join(cors_origin or ()).replace(",", " ").split()
    )
    key = (api_key or "").strip() or None
    config = Config(host, port, key, origins, tls_cert, tls_key, Limits(**limits), tls_client_ca)
    options = Options(
        redis_url or "", durability.value, replicas, None if no_worker else device, memory, blobs=blobs
    )
    return config, options, data_dir


def serve(**given: Any) -> None:
    """Run the service, with a worker and a Redis of its own unless told otherwise."""
    from gradwire_service import server

    flags.run(server.serve(*_settings(**given)))


def settings_from_environment() -> tuple[Config, Options]:
    """What `serve` would use if it were given no flags."""
    command = typer.Typer(add_completion=False)
    command.command()(_settings)
    config, options, _ = command([], standalone_mode=False)
    return config, options


# Typer reads the flags from the signature, so the fields of `Limits` take the place of `**limits` there.
*_own, _ = inspect.signature(_settings).parameters.values()
_FLAGS = inspect.Signature([*_own, *inspect.signature(Limits).parameters.values()])
serve.__signature__ = _FLAGS  # type: ignore[attr-defined]
_settings.__signature__ = _FLAGS  # type: ignore[attr-defined]
