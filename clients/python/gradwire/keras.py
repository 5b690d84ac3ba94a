"""gradwire for Keras 3 on JAX or torch: a callback that moves the model's optimizer into a session."""

import glob
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from gradwire import _adapters, _marks, _trees
from gradwire._array_bodies import as_array
from gradwire._stepper import Stepper
from gradwire.client import Client, Session
from gradwire.dtypes import Tensor
from gradwire.errors import Invalid

__all__ = ["Callback"]

# Keras does these itself, around the update.
_LOCAL = ("clipnorm", "global_clipnorm", "clipvalue", "use_ema", "loss_scale_factor", "learning_rate")


def _rule(optimizer: Any) -> dict[str, Any]:
    kind = type(optimizer)
    if not kind.__module__.startswith("keras.") or kind.__name__ in ("LossScaleOptimizer", "Muon"):
        raise Invalid(f"{kind.__name__} cannot run remotely; use one of Keras's plain optimizers")
    config = {name: value for name, value in optimizer.get_config().items() if name not in _LOCAL}
    return config | {"name": kind.__name__, "preset": "keras", "weight_decay": 0}


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Each step of `fit` is a durable step of the session `name`. Run again, it goes on from its last epoch.

    `settings` are the session's others, such as `keep`.
    """

    def __init__(
        self,
        name: str,
        *,
        client: Client | None = None,
        if_exists: _adapters.IfExists = "resume",
        **settings: Any,
    ) -> None:
        super().__init__()
        if keras.backend.backend() not in ("jax", "torch"):
            raise Invalid(f"Keras's {keras.backend.backend()} backend is not supported; use jax or torch")
        _adapters.check_arguments(client, settings, derived=("optimizer", "buffers", "default_buffers"))
        self._name = name
        self._options: dict[str, Any] = {"client": client, "if_exists": if_exists}
        self._settings = settings
        self._variables: dict[str, Any] = {}
        self._stored: dict[str, Tensor] = {}
        self._epochs = 0
        self._foreign, self._generators = _for_backend()

    @property
    def session(self) -> Session:
        return self._stepper.session

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        if not model.built:
            raise Invalid("the model has no weights yet; give it an Input, or call it once before fit")
        self._variables = {}
        for variable in model.weights:
            taken = variable.path in self._variables
            self._variables[f"{variable.path}#{len(self._variables)}" if taken else variable.path] = variable
        settings = {"script_owns_lr": True, **self._settings, "default_buffers": False}
        settings["buffers"] = [glob.escape(name) for name, v in self._variables.items() if not v.trainable]
        rule = _rule(model.optimizer)
        self._stepper = Stepper(self._name, self._values, optimizer=rule, settings=settings, **self._options)
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        self._resume()
        model.optimizer._backend_update_step = self._update
        model.make_train_function(force=True)  # One that is compiled already has the local update in it.

    def _resume(self) -> None:
        marked = self._stepper.marked_state(self._foreign)
        if marked is not None:
            self._stepper.go_back_to_mark()
        self._stored = dict(self._stepper.pull({name: tuple(v.shape) for name, v in self._variables.items()}))
        for name, variable in self._variables.items():
            variable.assign(self._stored[name].copy())
        self._epochs = 0
        if marked is None:
            return
        for variable, value in zip(self._others(), marked["others"], strict=True):
            variable.assign(value)
        self._epochs = self._stepper.iterations
        self.model._initial_epoch = self._epochs
        data = _data_of_fit()
        for _ in range(self._epochs):
            data.on_epoch_end()  # Keras seeds its shuffle with its own count of these.
        self._generators.set_generators(marked["generators"])
        warnings.warn(
            f"gradwire resumes after epoch {self._epochs}. Other callbacks start afresh, and so does data "
            "that keeps an order or a position of its own, such as a tf.data pipeline",
            stacklevel=2,
        )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epochs = epoch
        self._mark()

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        self._epochs = epoch + 1
        self.session.report(logs or {})

    def on_train_end(self, logs: Any = None) -> None:
        self._mark()
        self.model._initial_epoch = None
        del self.model.optimizer._backend_update_step
        self.model.make_train_function(force=True)

    def _values(self) -> dict[str, Tensor]:
        return {name: as_array(name, variable.value) for name, variable in self._variables.items()}

    def _others(self) -> list[Any]:
        """The seeds of layers, and the optimizer's count, rate and averages."""
        optimizer = self.model.optimizer
        weights = set(map(id, self._variables.values()))
        seeds = [variable for variable in self.model.non_trainable_variables if id(variable) not in weights]
        averages = optimizer._model_variables_moving_average if optimizer.use_ema else []
        return [*seeds, *(variable for variable in optimizer.variables if not variable.shape), *averages]

    def _edits(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: value for name, value in values.items() if not np.array_equal(value, self._stored[name])
        }

    def _mark(self) -> None:
        others = [as_array(variable.path, variable.value) for variable in self._others()]
        edits = self._edits(self._values())
        self._stepper.push(edits)
        self._stored |= {name: value.copy() for name, value in edits.items()}
        state = {"others": others, "generators": self._generators.generators()}
        self._stepper.mark(state, self._foreign, self._epochs)

    def _update(self, gradients: Sequence[Any], variables: Sequence[Any], lr: Any) -> None:
        names = {id(variable): name for name, variable in self._variables.items()}
        chosen = [names[id(variable)] for variable in variables]

        def step(gradients: Sequence[Any], values: Sequence[Any], lr: Any) -> list[Tensor]:
            edits = self._edits(
                {name: as_array(name, value) for name, value in zip(chosen, values, strict=True)}
            )
            rate = {"lr": as_array("lr", lr)}
            self._stored |= self._stepper.step(
                dict(zip(chosen, gradients, strict=True)), edits, optimizer=rate
            )
            return [self._stored[name].copy() for name in chosen]

        values = [variable.value for variable in variables]
        arguments = (list(gradients), values, keras.ops.convert_to_tensor(lr))
        if keras.backend.backend() == "jax":
            from jax.experimental import io_callback

            stepped = io_callback(step, values, *arguments)
        else:
            stepped = step(*arguments)
        for variable, value in zip(variables, stepped, strict=True):
            variable.assign(value)


def _data_of_fit() -> Any:
    """The training data of the `fit` that is calling. Keras shows it to no callback."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next(
        frame.f_locals["epoch_iterator"] for frame in frames if "epoch_iterator" in frame.f_locals
    ).data_adapter


def _for_backend() -> tuple[_trees.Foreign, Any]:
    """How to store the backend's types, and the module that knows its random generators."""
    if keras.backend.backend() != "torch":
        return _trees.Foreign(), _marks
    from gradwire.torch import _tracked

    return _tracked.TorchTypes(), _tracked
