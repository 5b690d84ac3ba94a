"""The calls of a federated session: contributions, scores, rounds and the sites' tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradwire._bodies import Tensors, body, exact_body, ties
from gradwire._calls.handle import Handle, Json, Version
from gradwire._plans import Plan
from gradwire.parameters import Parameters


class FederatedCalls(Handle):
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
        fields = {
            "client": client,
            "base_version": base_version,
            "weight": weight,
            "metrics": metrics,
            "block_size": block_size,
            "session_id": session_id,
            "tag": tag,
            "tied": ties(parameters),
        }
        request = body(fields, parameters, deltas=deltas, gradients=gradients, buffers=buffers, scales=scales)
        return self._tensors("POST", "/updates", request, key=key)

    def _last_parameters(self) -> Plan[Parameters]:
        """The current ones, for a site that wants no further round to start."""
        received = yield from self._call("GET", "/parameters", query={"until_version": 0})
        return Parameters.from_body(received.array())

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
        fields = {
            "metrics": metrics,
            "version": version,
            "weight": weight,
            "client": client,
            "session_id": session_id,
        }
        return self._json("POST", "/evaluations", body(fields), key=key)

    def _evaluations(self, *, after: int | None = None) -> Plan[list[Json]]:
        """Each site's evaluations and training metrics, for the versions above `after`."""
        return list((yield from self._json("GET", "/evaluations", query={"after": after}))["evaluations"])

    def _steer(self, fields: Json, base_version: int | None, key: str | None) -> Plan[int]:
        request = exact_body({**fields, "base_version": base_version})
        return self._version("POST", "/round", request, key=key)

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

    def _create_token(
        self, client: str | int, *, expires_in_s: float | None = None, weight: float | None = None
    ) -> Plan[Json]:
        """A participant's `token`, with its `id`. It reads this session and contributes as `client`.

        A `weight` replaces whatever weight that client sends.
        """
        request = body({"client": client, "expires_in_s": expires_in_s, "weight": weight})
        return self._json("POST", "/tokens", request)

    def _tokens(self) -> Plan[list[Json]]:
        """The live tokens, without their secrets."""
        return list((yield from self._json("GET", "/tokens"))["tokens"])

    def _revoke_tokens(self, *, client: str | None = None, id: str | None = None) -> Plan[None]:
        """Revokes the tokens of one client, or the one token with this id."""
        yield from self._call("DELETE", "/tokens", query={"client": client, "id": id})
