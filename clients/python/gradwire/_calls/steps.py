"""The calls that step, read and set a session's tensors."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gradwire import _lazy
from gradwire._bodies import Tensors, body, file_body, ties
from gradwire._calls.handle import Handle, Json, Version, poll_s
from gradwire._files import FilePath
from gradwire._plans import Plan
from gradwire._transport.messages import Progress
from gradwire.errors import Invalid
from gradwire.parameters import Parameters


class StepCalls(Handle):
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
        fields = {
            "optimizer": optimizer,
            "groups": groups,
            "metrics": metrics,
            "base_version": base_version,
            "session_id": session_id,
            "dtype": dtype,
            "tied": ties(parameters),
        }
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
        query: Json = {"version": version, "after": after, "dtype": dtype, "averaged": bool(averaged)}
        if version is not None or after is None:
            received = yield from self._call("GET", "/parameters", query=query)
            return Parameters.from_body(received.array())
        end = time.monotonic() + timeout_s
        while True:
            wait_s = poll_s(end)
            received = yield from self._call(
                "GET", "/parameters", query=query | {"wait": wait_s}, wait_s=wait_s
            )
            if received.status == 200:
                return Parameters.from_body(received.array())
            if time.monotonic() >= end:
                raise TimeoutError(f"session {self.name!r} did not pass version {after} in {timeout_s} s")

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
        if isinstance(parameters, str | os.PathLike) and _lazy.published.is_whole_model(parameters):
            parameters = _lazy.published.read([Path(parameters)])
        if isinstance(parameters, str | os.PathLike):
            if groups is not None:
                raise Invalid("groups go with a mapping of tensors, and not with a file")
            request = file_body(parameters)
        else:
            request = body({"groups": groups, "tied": ties(parameters)}, parameters)
        query = {"add": bool(add), "base_version": base_version}
        return self._version("PUT", "/parameters", request.reported(progress), query=query, key=key)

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
