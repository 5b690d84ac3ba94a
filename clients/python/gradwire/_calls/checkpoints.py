"""The calls that move a whole session, or its model, to and from a file."""

from pathlib import Path

from gradwire import _files, _lazy
from gradwire._bodies import file_body
from gradwire._calls.handle import Handle, Json, Version
from gradwire._files import FilePath
from gradwire._plans import Plan
from gradwire._transport.messages import Progress
from gradwire.dtypes import Tensor


class CheckpointCalls(Handle):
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
        published = _lazy.published
        files = published.files_in((yield from self._status())["settings"]["metadata"])
        Path(folder).mkdir(parents=True, exist_ok=True)
        query = {"version": version, "averaged": bool(averaged)}
        yield from self._download("/parameters", query, published.weights_path(folder, files), progress)
        published.write_files(folder, files)

    def _backup(
        self, path: FilePath, *, labelled_only: bool = False, progress: Progress | None = None
    ) -> Plan[None]:
        """Like `save`, with the history, tokens, idempotency keys, kept versions and open round too."""
        return self._download("/backup", {"labelled_only": bool(labelled_only)}, path, progress)

    def _download(self, suffix: str, query: Json, path: FilePath, progress: Progress | None) -> Plan[None]:
        with _files.replacing(path) as sink:
            yield from self._call("GET", suffix, query=query, sink=sink, progress=progress)

    def _checkpoint(self, *, version: Version | None = None) -> Plan[Tensor]:
        """The session's checkpoint in memory, as uint8; `gradwire.codec.decode` opens it."""
        return (yield from self._call("GET", "/checkpoint", query={"version": version})).array()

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
        return self._json("POST", "/load", file_body(checkpoint).reported(progress), query=query, key=key)
