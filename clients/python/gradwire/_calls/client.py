"""The calls that make sessions, and those about the whole service."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from gradwire import _lazy
from gradwire._bodies import Tensors, body, file_body, ties, with_frozen
from gradwire._calls.handle import IfExists, Json
from gradwire._calls.session import SessionCalls
from gradwire._files import FilePath
from gradwire._plans import Plan, Server
from gradwire._transport.messages import Progress
from gradwire.dtypes import Tensor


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
            settings = _lazy.published.with_files(settings, Path(parameters))
            parameters = _lazy.published.read([Path(parameters)])
        request = body({"tied": ties(parameters), **with_frozen(settings)}, parameters).reported(progress)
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
        request = file_body(checkpoint).reported(progress)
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
        request = file_body(path).reported(progress)
        session = self.session(name)
        yield from session._call("PUT", "/backup", request, query={"if_exists": if_exists}, key=key)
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
