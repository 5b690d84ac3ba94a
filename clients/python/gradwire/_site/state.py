"""A site's own arrays. The server says, by their tags, which of its states count."""

import hashlib
import logging
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradwire import _files, codec
from gradwire._array_bodies import as_array
from gradwire._files import FilePath
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid

_log = logging.getLogger("gradwire")


class States:
    """The states that went with recent contributions: in memory, or else one file each under `state_dir`."""

    def __init__(self, state_dir: FilePath | None, session: str, client: str) -> None:
        self._in_memory: dict[str, Tensor] = {}
        self._folder = None
        self.is_in_use = False
        if state_dir is not None:
            # Sites and sessions may share a `state_dir`, and their names may hold anything.
            own = hashlib.sha256(repr((session, client)).encode()).hexdigest()[:16]
            self._folder = Path(state_dir).expanduser() / own
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _tags(self) -> list[str]:
        """Oldest first, since each starts with a count. Other files, such as .DS_Store, are not states."""
        return sorted(
            [path.name for path in self._folder.glob("[0-9]*-*")] if self._folder else self._in_memory
        )

    def current(self, site: Mapping[str, Any]) -> dict[str, Tensor]:
        """A copy of the state that counts, by the status's `site`. Older ones are dropped."""
        tags = self._tags()
        tag = site["waiting_tag"] or site["applied_tag"]
        self.is_in_use = bool(tags)
        # The newest stays too: its contribution may still be on its way, from before a restart.
        for old in set(tags[:-1]) - {site["waiting_tag"], site["applied_tag"]}:
            if self._folder:
                (self._folder / old).unlink()
            else:
                del self._in_memory[old]
        if tag in tags:
            packed = (
                np.fromfile(self._folder / tag, np.uint8) if self._folder else self._in_memory[tag].copy()
            )
            return codec.decode(packed)[1]
        if tag:
            _log.warning(
                "gradwire has lost the `round.state` of site %r, which starts empty again; "
                "it outlives a restart with `rounds(state_dir=...)`",
                site["client"],
            )
        return {}

    def stage(self, state: Mapping[str, Any]) -> str | None:
        """Keeps a state before its contribution is sent, and returns the tag to send."""
        if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
            raise Invalid("round.state is a mapping of name to array")
        if not state and not self.is_in_use:
            return None
        self.is_in_use = True
        packed = codec.pack({}, {name: as_array(name, value) for name, value in state.items()})
        count = max((int(tag.partition("-")[0]) for tag in self._tags()), default=0) + 1
        tag = f"{count:012}-{secrets.token_hex(8)}"
        if self._folder:
            with _files.replacing(self._folder / tag) as file:
                file.write(packed.data)
        else:
            self._in_memory[tag] = packed
        return tag
