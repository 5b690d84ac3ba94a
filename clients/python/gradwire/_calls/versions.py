"""The calls that keep versions, and go back to them."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from gradwire import _lazy
from gradwire._bodies import Tensors, body, exact_body
from gradwire._calls.handle import Handle, Json, Version
from gradwire._header import MEDIA_TYPE
from gradwire._plans import Plan
from gradwire.errors import Invalid
from gradwire.parameters import Label


class VersionCalls(Handle):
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
        fields = {"version": version, "ttl_s": ttl_s, "extra": extra, "session_id": session_id}
        return self._version("PUT", _label_path(label), body(fields, tensors), key=key)

    def _label(self, label: str) -> Plan[Label]:
        """A label, with its `extra` and `tensors`."""
        received = yield from self._call("GET", _label_path(label))
        if received.media_type != MEDIA_TYPE:
            return Label(**received.json(), tensors={})
        fields, tensors = _lazy.codec.decode(received.array())
        return Label(**fields, tensors=_lazy.codec.by_field(tensors, "tensors").get("tensors", {}))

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
        request = exact_body({"version": version, "base_version": base_version, "session_id": session_id})
        return self._version("POST", "/rewind", request, key=key)


def _label_path(label: str) -> str:
    if not isinstance(label, str) or not label.strip("."):
        raise Invalid(f"{label!r} cannot be a label")
    return f"/versions/{quote(label, safe='')}"
