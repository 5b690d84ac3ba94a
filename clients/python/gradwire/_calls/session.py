"""All the calls on one session, and those among them that manage it and read its records."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from gradwire._bodies import body, exact_body
from gradwire._calls.checkpoints import CheckpointCalls
from gradwire._calls.federated import FederatedCalls
from gradwire._calls.handle import Handle, IfExists, Json, Version
from gradwire._calls.steps import StepCalls
from gradwire._calls.versions import VersionCalls
from gradwire._plans import Plan
from gradwire.errors import Damaged, MissingPlugin, NotFound


class SessionCalls(StepCalls, FederatedCalls, VersionCalls, CheckpointCalls):
    """Each write takes an idempotency `key`. Without one, the SDK still makes its own retries safe."""

    def _configure(self, /, *, key: str | None = None, **settings: Any) -> Plan[Json]:
        """Changes settings from the next step on, and returns the status. None turns a setting off."""
        return self._json("PATCH", "", exact_body(settings), key=key)

    def _fork(
        self, name: str, *, if_exists: IfExists = "error", key: str | None = None, **settings: Any
    ) -> Plan[Self]:
        """A new session from this one, with any `settings` changed. Another rule starts with fresh state."""
        fork = copy.copy(self)
        Handle.__init__(fork, self._server, name)
        request = exact_body({"name": name, **settings})
        yield from self._call("POST", "/fork", request, query={"if_exists": if_exists}, key=key)
        return fork

    def _delete(self) -> Plan[None]:
        """Deletes the session, its history and its tokens."""
        # Named by its id, so that a retry cannot delete a newer session of the same name.
        try:
            session_id = (yield from self._status())["id"]
        except Damaged, MissingPlugin:  # It cannot tell its id, and must still be able to go.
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

    def _events(self, *, after: int | None = None) -> Plan[list[Json]]:
        """Who did what and when, oldest first. `after` is an event's `id`."""
        events: list[Json] = []
        while True:
            page = yield from self._json("GET", "/events", query={"after": after})
            events += page["events"]
            after = page["next"]
            if after is None:
                return events
