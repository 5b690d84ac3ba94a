"""The SDK's public classes. What each method does is in `_calls`."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Self, Unpack

from gradwire._calls.client import ClientCalls
from gradwire._calls.session import SessionCalls
from gradwire._connection import Awaiting, Blocking, Options, awaiting, blocking
from gradwire._site.participant import LoopOptions, Participant
from gradwire._site.round import RoundCalls


class Round(RoundCalls):
    """One turn of a participant: train from `parameters`, which are of `version`, and `submit` the result.

    `config` is the session's, for this round. `state` holds the site's own arrays: a change to it counts only
    if this round's contribution is applied.
    """

    _io: Blocking
    submit = blocking(RoundCalls._submit)
    report = blocking(RoundCalls._report)


class AsyncRound(RoundCalls):
    """`Round` for asyncio."""

    _io: Awaiting
    submit = awaiting(RoundCalls._submit)
    report = awaiting(RoundCalls._report)


class Session(SessionCalls):
    """One named optimizer on the service."""

    def __init__(self, io: Blocking, name: str) -> None:
        super().__init__(io.server, name)
        self._io = io

    def fork(self, name: str, **settings: Any) -> Session:
        """A new session from this one, with any `settings` changed. It takes `if_exists` and `key` too."""
        return self._io.run(self._fork(name, **settings))

    def rounds(self, client: str | int | None = None, **options: Unpack[LoopOptions]) -> Iterator[Round]:
        """Each round that `client` may join, in any federated mode. A token gives the name itself.

        The loop ends at `until_version` or when the privacy budget is spent, and raises `TimeoutError` after
        `timeout_s` with no round to join. `compression` is "float16", "bfloat16" or "int8". In `state_dir`,
        `round.state` outlives a restart. With `secure`, a session that is not secure is sent nothing.
        """
        participant = Participant(self, client, **options)
        while base := self._io.run(participant.next_base()):
            yield Round(participant, base, self._io)

    step = blocking(SessionCalls._step)
    parameters = blocking(SessionCalls._parameters)
    set_parameters = blocking(SessionCalls._set_parameters)
    read = blocking(SessionCalls._read)
    submit = blocking(SessionCalls._submit)
    evaluate = blocking(SessionCalls._evaluate)
    evaluations = blocking(SessionCalls._evaluations)
    events = blocking(SessionCalls._events)
    close_round = blocking(SessionCalls._close_round)
    abandon_round = blocking(SessionCalls._abandon_round)
    set_cohort = blocking(SessionCalls._set_cohort)
    keep = blocking(SessionCalls._keep)
    label = blocking(SessionCalls._label)
    forget = blocking(SessionCalls._forget)
    versions = blocking(SessionCalls._versions)
    rewind = blocking(SessionCalls._rewind)
    status = blocking(SessionCalls._status)
    configure = blocking(SessionCalls._configure)
    delete = blocking(SessionCalls._delete)
    history = blocking(SessionCalls._history)
    report = blocking(SessionCalls._report)
    save = blocking(SessionCalls._save)
    save_model = blocking(SessionCalls._save_model)
    backup = blocking(SessionCalls._backup)
    checkpoint = blocking(SessionCalls._checkpoint)
    load = blocking(SessionCalls._load)
    create_token = blocking(SessionCalls._create_token)
    tokens = blocking(SessionCalls._tokens)
    revoke_tokens = blocking(SessionCalls._revoke_tokens)


class Client(ClientCalls[Session]):
    """The service at `url`, by default `GRADWIRE_URL` or the local one. Threads may share a client.

    Options: `api_key` (or `GRADWIRE_API_KEY`), `timeout_s` of silence before an attempt fails, `retry_s` of
    failed attempts before a call does, and `ca_file` (or `GRADWIRE_CA_FILE`) for a private certificate.
    This client's own is `cert_file` with `key_file` (or `GRADWIRE_CERT_FILE` and `GRADWIRE_KEY_FILE`).
    """

    def __init__(self, url: str | None = None, **options: Unpack[Options]) -> None:
        self._io = Blocking(url, **options)
        self._server = self._io.server

    def session(self, name: str) -> Session:
        return Session(self._io, name)

    create = blocking(ClientCalls[Session]._create)
    restore = blocking(ClientCalls[Session]._restore)
    restore_backup = blocking(ClientCalls[Session]._restore_backup)
    storage = blocking(ClientCalls[Session]._storage)
    sessions = blocking(ClientCalls[Session]._sessions)
    optimizers = blocking(ClientCalls[Session]._optimizers)
    workers = blocking(ClientCalls[Session]._workers)

    def close(self) -> None:
        self._io.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSession(SessionCalls):
    """One named optimizer on the service."""

    def __init__(self, io: Awaiting, name: str) -> None:
        super().__init__(io.server, name)
        self._io = io

    async def fork(self, name: str, **settings: Any) -> AsyncSession:
        """A new session from this one, with any `settings` changed. It takes `if_exists` and `key` too."""
        return await self._io.run(self._fork(name, **settings))

    async def rounds(
        self, client: str | int | None = None, **options: Unpack[LoopOptions]
    ) -> AsyncIterator[AsyncRound]:
        """`Session.rounds`, for `async for`."""
        participant = Participant(self, client, **options)
        while base := await self._io.run(participant.next_base()):
            yield AsyncRound(participant, base, self._io)

    step = awaiting(SessionCalls._step)
    parameters = awaiting(SessionCalls._parameters)
    set_parameters = awaiting(SessionCalls._set_parameters)
    read = awaiting(SessionCalls._read)
    submit = awaiting(SessionCalls._submit)
    evaluate = awaiting(SessionCalls._evaluate)
    evaluations = awaiting(SessionCalls._evaluations)
    events = awaiting(SessionCalls._events)
    close_round = awaiting(SessionCalls._close_round)
    abandon_round = awaiting(SessionCalls._abandon_round)
    set_cohort = awaiting(SessionCalls._set_cohort)
    keep = awaiting(SessionCalls._keep)
    label = awaiting(SessionCalls._label)
    forget = awaiting(SessionCalls._forget)
    versions = awaiting(SessionCalls._versions)
    rewind = awaiting(SessionCalls._rewind)
    status = awaiting(SessionCalls._status)
    configure = awaiting(SessionCalls._configure)
    delete = awaiting(SessionCalls._delete)
    history = awaiting(SessionCalls._history)
    report = awaiting(SessionCalls._report)
    save = awaiting(SessionCalls._save)
    save_model = awaiting(SessionCalls._save_model)
    backup = awaiting(SessionCalls._backup)
    checkpoint = awaiting(SessionCalls._checkpoint)
    load = awaiting(SessionCalls._load)
    create_token = awaiting(SessionCalls._create_token)
    tokens = awaiting(SessionCalls._tokens)
    revoke_tokens = awaiting(SessionCalls._revoke_tokens)


class AsyncClient(ClientCalls[AsyncSession]):
    """`Client` for asyncio."""

    def __init__(self, url: str | None = None, **options: Unpack[Options]) -> None:
        self._io = Awaiting(url, **options)
        self._server = self._io.server

    def session(self, name: str) -> AsyncSession:
        return AsyncSession(self._io, name)

    create = awaiting(ClientCalls[AsyncSession]._create)
    restore = awaiting(ClientCalls[AsyncSession]._restore)
    restore_backup = awaiting(ClientCalls[AsyncSession]._restore_backup)
    storage = awaiting(ClientCalls[AsyncSession]._storage)
    sessions = awaiting(ClientCalls[AsyncSession]._sessions)
    optimizers = awaiting(ClientCalls[AsyncSession]._optimizers)
    workers = awaiting(ClientCalls[AsyncSession]._workers)

    async def close(self) -> None:
        await self._io.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
