"""gradwire for JAX: pytrees go to a session, and come back with their structure."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from gradwire import _adapters, _marks, _trees
from gradwire._array_bodies import as_array
from gradwire._stepper import Stepper
from gradwire.client import Client, Session
from gradwire.dtypes import Tensor
from gradwire.errors import Conflict, Invalid

__all__ = ["Remote", "flatten", "remote", "unflatten"]


_LARGE_BYTES = 1 << 18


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


def unflatten[Tree](like: Tree, parameters: Mapping[str, Tensor]) -> Tree:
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


class _Jax(_trees.Foreign):
    def simplified(self, value: Any) -> Any | None:
        if not isinstance(value, jax.Array):
            return None
        if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
            return [np.asarray(jax.random.key_data(value)), str(jax.random.key_impl(value))]
        return [np.asarray(value), None]

    def restored(self, simplified: Any) -> Any:
        array, generator = simplified
        return (
            jax.numpy.asarray(array) if generator is None else jax.random.wrap_key_data(array, impl=generator)
        )


class Remote[Tree]:
    """An optimizer of one pytree, as `remote` makes it."""

    def __init__(self, stepper: Stepper, like: Tree) -> None:
        self._stepper = stepper
        self._layout = _Layout(like)
        self._leaves: dict[str, Any] = dict.fromkeys(self._layout.shapes)
        self._copies: dict[str, Tensor] = {}  # Of the NumPy leaves, which the caller can edit in place.
        self._take(stepper.pull(self._layout.shapes))

    @property
    def session(self) -> Session:
        return self._stepper.session

    @property
    def steps(self) -> int:
        """The steps taken, with those of the run that this one resumed."""
        return self._stepper.steps

    @property
    def iterations(self) -> int:
        """How often `mark` has been called, also by the run that this one resumed."""
        return self._stepper.iterations

    def parameters(self) -> Tree:
        """The session's present parameters."""
        return self._take(self._stepper.pull(self._layout.shapes))

    def averaged(self) -> Tree:
        """The session's averaged weights, to evaluate. Training goes on from the tree of the last step."""
        leaves = self._layout.place(self.session.read(list(self._leaves), averaged=True))
        tree: Tree = self._layout.structure.unflatten([leaves[name] for name in self._leaves])
        return tree

    def track[State](self, state: State) -> tuple[Tree, State]:
        """The parameters and the state to start the loop with: in a resumed run, those of the last mark.

        `state` is a pytree of all else that the loop carries, such as random keys and batch statistics.
        """
        marked = self._stepper.marked_state(_Jax())
        if marked is not None:
            leaves = _named(state)
            if differing := leaves.keys() ^ marked["leaves"].keys():
                raise Conflict(f"the state's leaf {min(differing)!r} is in only one of this run and its mark")
            self._stepper.go_back_to_mark()
            restored = (_placed_like(leaf, marked["leaves"][name]) for name, leaf in leaves.items())
            state = jax.tree.unflatten(jax.tree.structure(state), restored)
            _marks.set_generators(marked["generators"])
        parameters = self._resumed(marked)
        self._stepper.mark(self._to_mark(state), _Jax(), self.iterations)
        return parameters, state

    def mark(self, state: Any = None, parameters: Tree | None = None, label: str | None = None) -> None:
        """Says that an iteration is whole. Give `parameters` if the loop has changed them since the step."""
        edits = self._edits(parameters)
        self._stepper.push(edits)
        self._keep(edits)
        self._stepper.mark(self._to_mark(state), _Jax(), self.iterations + 1, label)

    def _to_mark(self, state: Any) -> dict[str, Any]:
        return {"leaves": _named(state), "generators": _marks.generators()}

    def _resumed(self, marked: Mapping[str, Any] | None) -> Tree:
        return self.parameters()

    def step(self, gradients: Any, parameters: Tree | None = None, **fields: Any) -> Tree:
        """Applies `gradients` and returns the whole tree. A buffer, or a leaf whose gradient is None, stays.

        Those leaves of `parameters` that differ from the ones last returned are stored first. `fields` are
        those of `Session.step`, such as `metrics`.
        """
        edits = self._edits(parameters)
        reply = self._stepper.step(self._gradients(gradients), edits, **fields)
        self._keep(edits)
        return self._take(reply)

    def _gradients(self, tree: Any) -> dict[str, Tensor]:
        return {
            name: as_array(name, leaf)
            for name, leaf in self._match(tree, "gradients").items()
            if leaf is not None and name not in self._stepper.unoptimized
        }

    def _edits(self, parameters: Tree | None) -> dict[str, Any]:
        given = {} if parameters is None else self._match(parameters, "parameters")
        return {name: leaf for name, leaf in given.items() if self._is_edited(name, leaf)}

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

    def _take(self, arrays: Mapping[str, Tensor]) -> Tree:
        self._keep(self._layout.place(arrays))
        tree: Tree = self._layout.structure.unflatten(self._leaves.values())
        return tree


def _placed_like(like: Any, leaf: Any) -> Any:
    return jax.device_put(leaf, like.sharding) if isinstance(like, jax.Array) and like.committed else leaf


def remote[Tree](
    parameters: Tree,
    name: str,
    *,
    optimizer: Mapping[str, Any] | str,
    client: Client | None = None,
    if_exists: _adapters.IfExists = "error",
    **settings: Any,
) -> Remote[Tree]:
    """Creates the session `name` for a pytree, from `optimizer` and the other settings.

    If the name is taken, `if_exists` must say to "resume" or to "replace". Start from `.parameters()`.
    """
    first = partial(flatten, parameters)
    stepper = Stepper(name, first, optimizer=optimizer, client=client, if_exists=if_exists, settings=settings)
    return Remote(stepper, parameters)
