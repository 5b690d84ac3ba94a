"""gradwire for JAX: pytrees go to a session, and come back with their structure."""

import weakref
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from gradwire import _adapters
from gradwire._bodies import as_array
from gradwire.client import Client, Session
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid
from gradwire.parameters import Parameters

__all__ = ["Remote", "flatten", "remote", "unflatten"]

Tree = TypeVar("Tree")

_LARGE_BYTES = 1 << 18
_REMEDY = "parameters() gives the session's present ones, from which steps go on"


def _named(tree: Any) -> dict[str, Any]:
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator="/") or "value"
        if name in leaves:
            raise Invalid(f"two leaves of the pytree are both named {name!r}; rename a key that holds '/'")
        leaves[name] = leaf
    return leaves


def flatten(tree: Any) -> dict[str, Tensor]:
    """The leaves of a pytree as a mapping for the SDK, named by their paths, as in "dense/kernel"."""
    return {name: as_array(name, leaf) for name, leaf in _named(tree).items()}


def unflatten(like: Tree, parameters: Mapping[str, Tensor]) -> Tree:
    """A pytree with the structure, dtypes and devices of `like`, and the values in `parameters`."""
    layout = _Layout(like)
    for name, shape in layout.shapes.items():
        if name not in parameters or np.shape(parameters[name]) != shape:
            raise Invalid(f"the pytree's {name!r}, of shape {list(shape)}, is not among the parameters")
    placed = layout.place({name: np.asarray(parameters[name]) for name in layout.shapes})
    tree: Tree = layout.structure.unflatten(placed[name] for name in layout.shapes)
    return tree


# For small arrays, a compiled call is ten times as quick a way onto the device as `device_put`.
_onto_device = jax.jit(lambda arrays: arrays)


class _Layout:
    """How a pytree holds its leaves. Those that are not JAX arrays come back as NumPy's."""

    def __init__(self, tree: Any) -> None:
        self.structure: Any = jax.tree.structure(tree)
        leaves = _named(tree)
        typed = {n: leaf if isinstance(leaf, jax.Array) else as_array(n, leaf) for n, leaf in leaves.items()}
        self.shapes = {name: leaf.shape for name, leaf in typed.items()}
        self._dtypes = {name: leaf.dtype for name, leaf in typed.items()}
        arrays = {name: leaf for name, leaf in typed.items() if isinstance(leaf, jax.Array)}
        self._small = {n for n, leaf in arrays.items() if leaf.nbytes < _LARGE_BYTES and not leaf.committed}
        self._shardings = {
            n: leaf.sharding if leaf.committed else None for n, leaf in arrays.items() if n not in self._small
        }

    def place(self, arrays: Mapping[str, Tensor]) -> dict[str, Any]:
        placed: dict[str, Any] = {n: a.astype(self._dtypes[n], copy=False) for n, a in arrays.items()}
        if small := [name for name in placed if name in self._small]:
            placed.update(zip(small, _onto_device([placed[name] for name in small]), strict=True))
        if rest := [name for name in self._shardings if name in placed]:
            moved = jax.device_put([placed[name] for name in rest], [self._shardings[name] for name in rest])
            placed.update(zip(rest, moved, strict=True))
        return placed


class Remote(Generic[Tree]):
    """An optimizer of one pytree, as `remote` makes it. `steps` includes those of a run that it resumed."""

    def __init__(self, session: Session, layout: _Layout) -> None:
        self.session = session
        self._layout = layout
        self._id = ""
        self._buffers: set[str] = set()
        self._leaves: dict[str, Any] = dict.fromkeys(layout.shapes)
        self._copies: dict[str, Tensor] = {}  # Of the NumPy leaves, which the caller can edit in place.
        self._outdated = _adapters.Outdated()
        self._version = 0
        self.steps = 0

    def parameters(self) -> Tree:
        """The session's present parameters."""
        status = self.session.status()
        _adapters.require_tensors(status, self._layout.shapes)
        _adapters.require_unfederated(status)
        tree = self._take(self.session.read(list(self._leaves)))
        self._id = status["id"]
        self._buffers = {name for name, info in status["tensors"].items() if info["buffer"] or info["frozen"]}
        self._outdated.clear()
        return tree

    def step(self, gradients: Any, parameters: Tree | None = None, **fields: Any) -> Tree:
        """Applies `gradients` and returns the whole tree. A buffer, or a leaf whose gradient is None, stays.

        Those leaves of `parameters` that differ from the ones last returned are stored first. `fields` are
        those of `Session.step`, such as `metrics`.
        """
        sent = {
            name: as_array(name, leaf)
            for name, leaf in self._match(gradients, "gradients").items()
            if leaf is not None and name not in self._buffers
        }
        given = {} if parameters is None else self._match(parameters, "parameters")
        edits = {name: leaf for name, leaf in given.items() if self._is_edited(name, leaf)}
        with _adapters.sole_writer(self.session, self._version, _REMEDY):
            self._outdated.refuse(edits, self._version)
            reply = self.session.step(
                sent, parameters=edits, base_version=self._version, session_id=self._id, **fields
            )
        self._outdated.note_step(self._version, reply, self._leaves)
        self._keep(edits)
        return self._take(reply)

    def _is_edited(self, name: str, leaf: Any) -> bool:
        stored = self._copies.get(name, self._leaves[name])
        return leaf is not stored and not np.array_equal(as_array(name, leaf), stored)

    def _keep(self, leaves: Mapping[str, Any]) -> None:
        for name, leaf in leaves.items():
            self._leaves[name] = leaf
            if isinstance(leaf, np.ndarray):
                self._copies[name] = leaf.copy()
            else:
                self._copies.pop(name, None)

    def _match(self, tree: Any, what: str) -> dict[str, Any]:
        try:
            return dict(zip(self._leaves, self._layout.structure.flatten_up_to(tree), strict=True))
        except ValueError as error:
            raise Invalid(f"{what} must have the structure of the session's pytree: {error!s:.300}") from None

    def _take(self, reply: Parameters) -> Tree:
        self._keep(self._layout.place(reply))
        self._version = reply.version
        self.steps = reply.info["step"]
        tree: Tree = self._layout.structure.unflatten(self._leaves.values())
        return tree


def remote(
    parameters: Tree,
    name: str,
    *,
    optimizer: Mapping[str, Any],
    client: Client | None = None,
    if_exists: _adapters.IfExists = "error",
    **settings: Any,
) -> Remote[Tree]:
    """Creates the session `name` for a pytree, from `optimizer` and the other settings.

    If the name is taken, `if_exists` must say to "resume" or to "replace". Start from `.parameters()`.
    """
    _adapters.check_arguments(client, settings)
    if not isinstance(optimizer, Mapping):
        raise Invalid(f'optimizer is a mapping such as {{"name": "adam"}}, not a {type(optimizer).__name__}')
    layout = _Layout(parameters)
    connected = client or Client()
    session = connected.session(name)
    if _adapters.resumable(session, if_exists, str(optimizer.get("name"))):
        connected.create(name, optimizer=optimizer, if_exists="keep", **settings)  # refuses other settings
    else:
        choice: Any = "replace" if if_exists == "replace" else "error"
        connected.create(
            name, optimizer=optimizer, parameters=flatten(parameters), if_exists=choice, **settings
        )
    made: Remote[Tree] = Remote(session, layout)
    made.parameters()
    if client is None:
        weakref.finalize(made, connected.close)
    return made
