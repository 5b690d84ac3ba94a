"""Every call of the SDK, written once as a plan."""

import copy
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

from gradwire import _published as published
from gradwire import codec
from gradwire._bodies import FilePath, Reported, Tensors, body, file_body, ties, with_frozen
from gradwire._plans import Body, Plan, Progress, Server
from gradwire._transport import Received
from gradwire.dtypes import Tensor
from gradwire.errors import Damaged, Invalid, MissingPlugin, NotFound
from gradwire.parameters import Label, Parameters

type Json = dict[str, Any]
type IfExists = Literal["error", "keep", "replace"]

type Version = int | str  # A number, or a label.

POLL_S = 30.0


class SessionCalls:
    """Each write takes an idempotency `key`. Without one, the SDK still makes its own retries safe."""

    _outage_s: float | None = None  # A participant's handle waits out an outage of up to this long.

    def __init__(self, server: Server, name: str) -> None:
        if not isinstance(name, str) or name in ("", ".", ".."):
            raise Invalid(f"{name!r} cannot be a session's name")
        self.name = name
        self._server = server
        # A proxy may decode an escaped slash, and the path might then lead to another session.
        is_in_query = "/" in name or "\\" in name
        self._path = "/sessions/-" if is_in_query else f"/sessions/{quote(name, safe='')}"
        self._query = {"name": name} if is_in_query else {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, url={self._server.url!r})"

    def _call(self, method: str, suffix: str, body: Body | None = None, **options: Any) -> Plan[Received]:
        if self._query:
            options["query"] = self._query | options.get("query", {})
        return self._server.call(method, self._path + suffix, body, outage_s=self._outage_s, **options)

    def _json(self, method: str, suffix: str, body: Body | None = None, **options: Any) -> Plan[Json]:
        reply: Json = (yield from self._call(method, suffix, body, **options)).json()
        return reply

    def _tensors(self, method: str, suffix: str, body: Body, **options: Any) -> Plan[Parameters]:
        received = yield from self._call(method, suffix, body, **options)
        if received.media_type == codec.MEDIA_TYPE:
            return Parameters.from_body(received.body)
        return Parameters.of(received.json(), {})  # a reply with no tensors is JSON

    def _step(
        self,
        gradients: Tensors,
        *,
        parameters: Tensors | None = None,
        rows: Tensors | None = None,
        optimizer: Mapping[str, Any] | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        metrics: Mapping[str, Any] | None = None,
        base_version: int | None = None,
        session_id: str | None = None,
        dtype: str | None = None,
        minimal: bool = False,
        key: str | None = None,
    ) -> Plan[Parameters]:
        """Applies `gradients` and returns the tensors that were stepped, or none if `minimal`.

        `parameters` replace the stored ones first. `rows` make a gradient sparse. `optimizer` and `groups`
        override settings for this step only. `dtype` asks for a narrower reply. With the `session_id` from
        the status, a session that has been replaced since raises `Stale`.
        """
        fields: Json = {"optimizer": optimizer, "groups": groups, "metrics": metrics}
        fields |= {"base_version": base_version, "session_id": session_id, "dtype": dtype}
        fields["tied"] = ties(parameters)
        request = body(fields, gradients, parameters=parameters, rows=rows)
        return self._tensors("POST", "/step", request, key=key, minimal=minimal)

    def _parameters(
        self,
        *,
        version: Version | None = None,
        after: int | None = None,
        timeout_s: float = 3600.0,
        dtype: str | None = None,
        averaged: bool = False,
    ) -> Plan[Parameters]:
        """The parameters: the current ones, or those of a kept `version`.

        With `after`, waits for a higher version, or raises `TimeoutError`. With `averaged`, they are the
        session's `ema`, or else the weights that a schedule-free rule evaluates.
        """
        if version is not None:
            query = {"version": version, "after": after, "dtype": dtype, **_averaged(averaged)}
            return Parameters.from_body((yield from self._call("GET", "/parameters", query=query)).body)
        end = time.monotonic() + timeout_s
        while True:
            wait_s = min(POLL_S, max(0.0, end - time.monotonic()))
            parameters = yield from self._poll(after, wait_s, dtype, averaged)
            if parameters is not None:
                return parameters
            if time.monotonic() >= end:
                raise TimeoutError(f"session {self.name!r} did not pass version {after} in {timeout_s} s")

    def _poll(
        self, after: int | None, wait_s: float, dtype: str | None = None, averaged: bool = False
    ) -> Plan[Parameters | None]:
        query: Json = {"after": after, "wait": None if after is None else wait_s, "dtype": dtype}
        query |= _averaged(averaged)
        received = yield from self._call("GET", "/parameters", query=query, wait_s=query["wait"] or 0.0)
        return Parameters.from_body(received.body) if received.status == 200 else None

    def _last_parameters(self) -> Plan[Parameters]:
        """The current ones, for a site that wants no further round to start."""
        received = yield from self._call("GET", "/parameters", query={"until_version": 0})
        return Parameters.from_body(received.body)

    def _set_parameters(
        self,
        parameters: Tensors | FilePath,
        *,
        add: bool = False,
        groups: Sequence[Mapping[str, Any]] | None = None,
        base_version: int | None = None,
        key: str | None = None,
        progress: Progress | None = None,
    ) -> Plan[int]:
        """Sets tensors, from a mapping, a safetensors file or a model's folder, and returns the new version.

        The optimizer's state stays. New names need `add`. Beside a mapping, `groups` replace the
        session's in the same write.
        """
        if isinstance(parameters, str | os.PathLike) and published.is_whole_model(parameters):
            parameters = published.read([Path(parameters)])
        if isinstance(parameters, str | os.PathLike):
            if groups is not None:
                raise Invalid("groups go with a mapping of tensors, and not with a file")
            request = file_body(parameters, progress)
        else:
            request = body({"groups": groups, "tied": ties(parameters)}, parameters)
        query = {"add": "true" if add else None, "base_version": base_version}
        return int((yield from self._json("PUT", "/parameters", request, query=query, key=key))["version"])

    def _read(
        self,
        names: Sequence[str] | None = None,
        *,
        rows: Tensors | None = None,
        dtype: str | None = None,
        averaged: bool = False,
    ) -> Plan[Parameters]:
        """The tensors in `names`, whole, and the given `rows` of others."""
        fields = {"names": names, "dtype": dtype, "averaged": averaged or None}
        return self._tensors("POST", "/read", body(fields, rows=rows))

    def _submit(
        self,
        *,
        parameters: Tensors | None = None,
        deltas: Tensors | None = None,
        gradients: Tensors | None = None,
        buffers: Tensors | None = None,
        scales: Tensors | None = None,
        block_size: int | None = None,
        client: str | int | None = None,
        base_version: int | None = None,
        session_id: str | None = None,
        weight: float | None = None,
        metrics: Mapping[str, Any] | None = None,
        tag: str | None = None,
        key: str | None = None,
    ) -> Plan[Parameters]:
        """Contributes one of `parameters`, `deltas` (new minus base) and `gradients` to a federated session.

        Beside the last two, `buffers` go as values, and `scales` make int8 ones floats again. The result has
        the `version`, with `received` and `quorum` in its `info`; in elastic mode it holds tensors too.
        With the `session_id` from the status, a session that has been replaced since raises `Stale`.
        """
        fields: Json = {"client": client, "base_version": base_version, "weight": weight}
        fields |= {"metrics": metrics, "block_size": block_size, "session_id": session_id, "tag": tag}
        fields["tied"] = ties(parameters)
        request = body(fields, parameters, deltas=deltas, gradients=gradients, buffers=buffers, scales=scales)
        return self._tensors("POST", "/updates", request, key=key)

    def _evaluate(
        self,
        metrics: Mapping[str, Any],
        *,
        version: Version,
        weight: float | None = None,
        client: str | int | None = None,
        session_id: str | None = None,
        key: str | None = None,
    ) -> Plan[Json]:
        """Reports one site's scores for a version, in place of any that it gave before."""
        fields: Json = {"metrics": metrics, "version": version, "weight": weight}
        fields |= {"client": client, "session_id": session_id}
        return self._json("POST", "/evaluations", body(fields), key=key)

    def _evaluations(self, *, after: int | None = None) -> Plan[list[Json]]:
        """Each site's evaluations and training metrics, for the versions above `after`."""
        return list((yield from self._json("GET", "/evaluations", query={"after": after}))["evaluations"])

    def _events(self, *, after: int | None = None) -> Plan[list[Json]]:
        """Who did what and when, oldest first. `after` is an event's `id`."""
        events: list[Json] = []
        while True:
            page = yield from self._json("GET", "/events", query={"after": after})
            events += page["events"]
            after = page["next"]
            if after is None:
                return events

    def _steer(self, fields: Json, base_version: int | None, key: str | None) -> Plan[int]:
        request = Body.of({**fields, "base_version": base_version})
        return int((yield from self._json("POST", "/round", request, key=key))["version"])

    def _close_round(self, *, base_version: int | None = None, key: str | None = None) -> Plan[int]:
        """Closes the round with those who are in, and returns the version: the same if it overflowed."""
        return self._steer({"action": "close"}, base_version, key)

    def _abandon_round(self, *, base_version: int | None = None, key: str | None = None) -> Plan[int]:
        """Drops the round's contributions. The version, which it returns, stays."""
        return self._steer({"action": "abandon"}, base_version, key)

    def _set_cohort(
        self, clients: Sequence[str] | None, *, base_version: int | None = None, key: str | None = None
    ) -> Plan[int]:
        """Says who may contribute to the open round, and returns the version. None restores the setting."""
        return self._steer({"cohort": clients}, base_version, key)

    def _keep(
        self,
        label: str,
        *,
        version: Version | None = None,
        ttl_s: float | None = None,
        extra: Mapping[str, Any] | None = None,
        tensors: Tensors | None = None,
        session_id: str | None = None,
        key: str | None = None,
    ) -> Plan[int]:
        """Keeps `version`, by default the current one, and returns its number. A label in use moves.

        `extra`, which is JSON, and `tensors` are kept with the label.
        """
        request = body(
            {"version": version, "ttl_s": ttl_s, "extra": extra, "session_id": session_id}, tensors
        )
        return int((yield from self._json("PUT", _label_path(label), request, key=key))["version"])

    def _label(self, label: str) -> Plan[Label]:
        """A label, with its `extra` and `tensors`."""
        received = yield from self._call("GET", _label_path(label))
        if received.media_type != codec.MEDIA_TYPE:
            return Label(**received.json(), tensors={})
        fields, tensors = codec.decode(received.body)
        return Label(**fields, tensors=codec.by_field(tensors, "tensors").get("tensors", {}))

    def _forget(self, label: str, *, key: str | None = None) -> Plan[None]:
        """Deletes a label. Its version goes too, unless something else keeps it."""
        yield from self._call("DELETE", _label_path(label), key=key)

    def _versions(self) -> Plan[Json]:
        """The `versions` that can be read, the `labels`, and the `bytes` that they hold."""
        return self._json("GET", "/versions")

    def _rewind(
        self,
        version: Version,
        *,
        base_version: int | None = None,
        session_id: str | None = None,
        key: str | None = None,
    ) -> Plan[int]:
        """Makes a kept version the present, under a new number, which it returns. Settings stay."""
        request = Body.of({"version": version, "base_version": base_version, "session_id": session_id})
        return int((yield from self._json("POST", "/rewind", request, key=key))["version"])

    def _status(self) -> Plan[Json]:
        """The version, step count, resolved settings, tensors and open round."""
        return self._json("GET", "")

    def _configure(self, /, *, key: str | None = None, **settings: Any) -> Plan[Json]:
        """Changes settings from the next step on, and returns the status. None turns a setting off."""
        return self._json("PATCH", "", Body.of(settings), key=key)

    def _delete(self) -> Plan[None]:
        """Deletes the session, its history and its tokens."""
        # Named by its id, so that a retry cannot delete a newer session of the same name.
        try:
            session_id = (yield from self._status())["id"]
        except (Damaged, MissingPlugin):  # It cannot tell its id, and must still be able to go.
            session_id = None
        try:
            yield from self._call("DELETE", "", query={"id": session_id})
        except NotFound:
            return

    def _history(self, *, after: int | None = None, limit: int | None = None) -> Plan[list[Json]]:
        """One record a version, oldest first: time, rate, gradient norm, metrics and participants."""
        records: list[Json] = []
        while True:
            wanted = None if limit is None else limit - len(records)
            page = yield from self._json("GET", "/history", query={"after": after, "limit": wanted})
            records += page["history"]
            after = page["next"]
            if after is None or len(records) == limit:
                return records

    def _report(
        self, metrics: Mapping[str, Any], *, version: Version | None = None, key: str | None = None
    ) -> Plan[None]:
        """Adds evaluation metrics to the history of a version, by default the current one."""
        yield from self._call("POST", "/history", body({"metrics": metrics, "version": version}), key=key)

    def _save(
        self, path: FilePath, *, version: Version | None = None, progress: Progress | None = None
    ) -> Plan[None]:
        """Streams the session's checkpoint to a file, which is replaced only by a whole one."""
        return self._download("/checkpoint", {"version": version}, path, progress)

    def _save_model(
        self,
        folder: FilePath,
        *,
        version: Version | None = None,
        averaged: bool = False,
        progress: Progress | None = None,
    ) -> Plan[None]:
        """Streams the parameters into a folder, beside the configuration that came with the model."""
        files = published.files_in((yield from self._status())["settings"]["metadata"])
        Path(folder).mkdir(parents=True, exist_ok=True)
        query = {"version": version, **_averaged(averaged)}
        yield from self._download("/parameters", query, published.weights_path(folder, files), progress)
        published.write_files(folder, files)

    def _backup(
        self, path: FilePath, *, labelled_only: bool = False, progress: Progress | None = None
    ) -> Plan[None]:
        """Like `save`, with the history, tokens, idempotency keys, kept versions and open round too."""
        return self._download("/backup", {"labelled_only": "true" if labelled_only else None}, path, progress)

    def _download(self, suffix: str, query: Json, path: FilePath, progress: Progress | None) -> Plan[None]:
        partial = Path(f"{os.fspath(path)}.{os.urandom(4).hex()}.part")
        try:
            with partial.open("wb") as sink:
                yield from self._call("GET", suffix, query=query, sink=sink, progress=progress)
                sink.flush()
                os.fsync(sink.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _checkpoint(self, *, version: Version | None = None) -> Plan[Tensor]:
        """The session's checkpoint in memory, as uint8; `gradwire.codec.decode` opens it."""
        return (yield from self._call("GET", "/checkpoint", query={"version": version})).body

    def _load(
        self,
        checkpoint: FilePath | Tensor,
        *,
        base_version: int | None = None,
        session_id: str | None = None,
        key: str | None = None,
        progress: Progress | None = None,
    ) -> Plan[Json]:
        """Makes a checkpoint's tensors, state and optimizer the next version, and returns the status.

        The session keeps its history, tokens and other settings.
        """
        query = {"base_version": base_version, "session_id": session_id}
        return self._json("POST", "/load", file_body(checkpoint, progress), query=query, key=key)

    def _fork(
        self, name: str, *, if_exists: IfExists = "error", key: str | None = None, **settings: Any
    ) -> Plan[Self]:
        """A new session from this one, with any `settings` changed. Another rule starts with fresh state."""
        fork = copy.copy(self)
        SessionCalls.__init__(fork, self._server, name)
        request = Body.of({"name": name, **settings})
        yield from self._call("POST", "/fork", request, query={"if_exists": if_exists}, key=key)
        return fork

    def _create_token(
        self, client: str | int, *, expires_in_s: float | None = None, weight: float | None = None
    ) -> Plan[Json]:
        """A participant's `token`, with its `id`. It reads this session and contributes as `client`.

        A `weight` replaces whatever weight that client sends.
        """
        return self._json(
            "POST", "/tokens", body({"client": client, "expires_in_s": expires_in_s, "weight": weight})
        )

    def _tokens(self) -> Plan[list[Json]]:
        """The live tokens, without their secrets."""
        return list((yield from self._json("GET", "/tokens"))["tokens"])

    def _revoke_tokens(self, *, client: str | None = None, id: str | None = None) -> Plan[None]:
        """Revokes the tokens of one client, or the one token with this id."""
        yield from self._call("DELETE", "/tokens", query={"client": client, "id": id})


def _averaged(averaged: bool) -> Json:
    return {"averaged": "true"} if averaged else {}


def _label_path(label: str) -> str:
    if not isinstance(label, str) or not label.strip("."):
        raise Invalid(f"{label!r} cannot be a label")
    return f"/versions/{quote(label, safe='')}"


class ClientCalls[S: SessionCalls](ABC):
    _server: Server

    @property
    def url(self) -> str:
        return self._server.url

    @abstractmethod
    def session(self, name: str) -> S:
        """A handle on a session that exists. It makes no request."""

    def _create(
        self,
        /,
        name: str,
        *,
        parameters: Tensors | FilePath | None = None,
        if_exists: IfExists = "error",
        key: str | None = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> Plan[S]:
        """Creates a session from `optimizer` and the other settings.

        `parameters` may be the path of a published model: a folder, an index of shards or one file.
        A name in use raises `AlreadyExists`, unless `if_exists` says to "keep" or "replace" that session.
        """
        session = self.session(name)
        if isinstance(parameters, str | os.PathLike):
            settings = published.with_files(settings, Path(parameters))
            parameters = published.read([Path(parameters)])
        request = body({"tied": ties(parameters), **with_frozen(settings)}, parameters)
        if progress:
            request = Body(Reported(request, progress), request.size)
        yield from session._call("PUT", "", request, query={"if_exists": if_exists}, key=key)
        return session

    def _restore(
        self,
        name: str,
        checkpoint: FilePath | Tensor,
        *,
        if_exists: IfExists = "error",
        key: str | None = None,
        progress: Progress | None = None,
    ) -> Plan[S]:
        """Creates a session from a checkpoint: a file, which is streamed, or its bytes as uint8."""
        request = file_body(checkpoint, progress)
        session = self.session(name)
        yield from session._call("PUT", "/checkpoint", request, query={"if_exists": if_exists}, key=key)
        return session

    def _restore_backup(
        self,
        name: str,
        path: FilePath,
        *,
        if_exists: IfExists = "error",
        key: str | None = None,
        progress: Progress | None = None,
    ) -> Plan[S]:
        """Creates a session from what `Session.backup` wrote. Its tokens work only under its old name."""
        session = self.session(name)
        yield from session._call(
            "PUT", "/backup", file_body(path, progress), query={"if_exists": if_exists}, key=key
        )
        return session

    def _storage(self) -> Plan[Json]:
        """The room that is left, in Redis and on disk."""
        return dict((yield from self._server.call("GET", "/storage")).json())

    def _sessions(self, *, search: str | None = None) -> Plan[list[Json]]:
        """A summary of each session, in order of name; with `search`, of those whose name holds it."""
        sessions: list[Json] = []
        query: Json = {"search": search, "limit": 1000}
        while True:
            page = (yield from self._server.call("GET", "/sessions", query=query)).json()
            sessions += page["sessions"]
            if page["next"] is None:
                return sessions
            query["after"] = page["next"]

    def _optimizers(self) -> Plan[list[Json]]:
        """Every rule, with the schema of its settings."""
        return list((yield from self._server.call("GET", "/optimizers")).json()["optimizers"])

    def _workers(self) -> Plan[list[Json]]:
        """The live workers, with their device and memory."""
        return list((yield from self._server.call("GET", "/workers")).json()["workers"])
