"""gradwire as an optax `GradientTransformation`, which also works under `jax.jit`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.experimental import io_callback

import gradwire.jax
from gradwire import _adapters
from gradwire._stepper import Stepper
from gradwire.client import Client
from gradwire.dtypes import Tensor, is_float
from gradwire.errors import Conflict, Invalid

__all__ = ["Transformation", "remote"]


class _Count(NamedTuple):
    steps: jax.Array


class _Optimizer(gradwire.jax.Remote[Any]):
    """The loop adds each update to its parameters, which for a few elements rounds to another last bit.

    The session's value stands, so the next update makes up for that. A mark keeps those elements.
    """

    def __init__(self, stepper: Stepper, like: Any, schedule: Callable[[Any], Any] | None) -> None:
        super().__init__(stepper, like)
        self._schedule = schedule
        self._rounded: dict[str, tuple[Tensor, Tensor]] = {}
        self._loop_has_them = not stepper.steps

    def parameters(self) -> Any:
        self._loop_has_them = True
        self._rounded = {}
        return super().parameters()

    def init(self, _: Any) -> _Count:
        return _Count(jax.numpy.asarray(self.steps, np.int32))

    def update(self, gradients: Any, state: _Count, params: Any = None, **extra: Any) -> tuple[Any, _Count]:
        """A loss that is given as `value` goes into the history."""
        if params is None:
            raise Invalid("update needs the parameters too: update(gradients, state, params)")
        lr = None if self._schedule is None else self._schedule(state.steps)
        arguments = (gradients, params, state.steps, lr, extra.get("value"))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            shapes = jax.eval_shape(lambda: jax.tree.map(lambda leaf: leaf.astype(_wide(leaf)), params))
            updates = io_callback(self._step, shapes, *arguments)
        else:
            updates = jax.tree.map(jax.numpy.asarray, self._step(*arguments))
        return updates, _Count(state.steps + 1)

    def _step(self, gradients: Any, params: Any, count: Any, lr: Any, loss: Any) -> Any:
        """It runs on the host, perhaps inside a compiled function, and so may not compute with JAX."""
        before = {name: np.asarray(leaf) for name, leaf in self._match(params, "params").items()}
        edits = self._edits(params)
        if edits and not self._loop_has_them:
            raise Conflict(
                "the session was resumed, so the loop must start from its .parameters() or .track()"
            )
        if lr is not None and np.asarray(count) != self.steps:
            raise Conflict(
                f"the optimizer's state counts {count} steps, and the session {self.steps}; init it again"
            )
        fields = {"optimizer": None if lr is None else {"lr": np.asarray(lr)}}
        fields["metrics"] = None if loss is None else {"loss": np.asarray(loss)}
        stepped = self._stepper.step(self._gradients(gradients), edits, **fields)
        self._loop_has_them = True
        self._rounded = {}
        updates = []
        for name, old in before.items():
            new = stepped.get(name, old)
            update = (
                np.subtract(new, old, dtype=_wide(old))
                if name in stepped
                else np.zeros(old.shape, _wide(old))
            )
            landed = np.asarray(old + update, old.dtype)
            places = np.flatnonzero(landed != new)
            if places.size:
                self._rounded[name] = (places, landed.reshape(-1)[places])
            self._leaves[name] = landed
            self._copies[name] = landed
            updates.append(update)
        return self._layout.structure.unflatten(updates)

    def _to_mark(self, state: Any) -> dict[str, Any]:
        return super()._to_mark(state) | {"rounded": self._rounded}

    def _resumed(self, marked: Mapping[str, Any] | None) -> Any:
        self._loop_has_them = True
        arrays = self._stepper.pull(self._layout.shapes)
        self._rounded = marked.get("rounded", {}) if marked else {}
        for name, (places, values) in self._rounded.items():
            np.put(arrays[name], places, values)
        return self._take(arrays)


def _wide(leaf: Any) -> Any:
    """Two 16-bit values may differ by one that has no 16-bit form."""
    return np.promote_types(leaf.dtype, np.float32) if is_float(leaf.dtype) else leaf.dtype


class Transformation(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """It also has all that a `gradwire.jax.Remote` has, such as `parameters`, `steps` and `mark`."""

    def __getattr__(self, name: str) -> Any:
        # A compiled step may still be on its way.
        jax.effects_barrier()  # type: ignore[no-untyped-call]
        return getattr(self.update.__self__, name)


def remote(
    parameters: Any,
    name: str,
    *,
    optimizer: Mapping[str, Any] | str,
    client: Client | None = None,
    if_exists: _adapters.IfExists = "error",
    **settings: Any,
) -> Transformation:
    """Like `gradwire.jax.remote`, with the preset `optax`. The `learning_rate` may be an optax schedule."""
    if not isinstance(optimizer, Mapping | str):
        raise Invalid(
            'optax cannot tell what is in a transformation; describe it, as in {"name": "adamw", "b1": 0.9}'
        )
    rule = {"preset": "optax", **({"name": optimizer} if isinstance(optimizer, str) else optimizer)}
    schedule = next((rule.pop(key) for key in ("learning_rate", "lr") if callable(rule.get(key))), None)
    first = partial(gradwire.jax.flatten, parameters)
    stepper = Stepper(name, first, optimizer=rule, client=client, if_exists=if_exists, settings=settings)
    made = _Optimizer(stepper, parameters, schedule)
    return Transformation(made.init, made.update)
