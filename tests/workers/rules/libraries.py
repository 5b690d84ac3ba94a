"""Runs a row of the table in the library that its preset names.

Each function takes the row, the first parameters, each step's gradients and each step's factor on the rate,
and yields the parameters after every step.
"""

import inspect
import os
from unittest import mock

os.environ["KERAS_BACKEND"] = "torch"

import adopt
import jax
import keras
import numpy as np
import optax
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch
import torch_optimizer

keras.config.set_floatx("float64")
keras.config.set_x64_mode("explicit_x64")

# Our name -> the library's; a pair of names splits a pair of values. Keys with a dot are for one rule.
_SPELLINGS = {
    "optax": {
        "lr": "learning_rate",
        "betas": ("b1", "b2"),
        "rmsprop.alpha": "decay",
        "rmsprop.initial_accumulator_value": "initial_scale",
        "adafactor.weight_decay": "weight_decay_rate",
        "adafactor.step_momentum": "momentum",
        "adafactor.d": "clipping_threshold",
        "adafactor.scale_parameter": "multiply_by_parameter_scale",
        "muon.momentum": "beta",
        "ademamix.betas": ("b1", "b2", "b3"),
        "prodigy.betas": "betas",
        "prodigy.d0": "estim_lr0",
        "prodigy.d_coef": "estim_lr_coef",
        "schedule_free_sgd.momentum": "b1",
    },
    "keras": {
        "lr": "learning_rate",
        "betas": ("beta_1", "beta_2"),
        "eps": "epsilon",
        "alpha": "rho",
        "lr_power": "learning_rate_power",
        **{penalty: f"{penalty}_regularization_strength" for penalty in ("l1", "l2", "l2_shrinkage")},
    },
    "torch_optimizer": {"decoupled_weight_decay": "decouple_weight_decay"},
    "authors": {
        "decoupled_weight_decay": "decouple",
        "max_precond_dim": "max_precondition_dim",
        "normalize_grads": "normalize_gradient",
    },
}
# SOAP's authors publish no package, so it comes from a collection of optimizers.
AUTHORS = {
    "adopt": adopt.ADOPT,
    "prodigy": prodigyopt.Prodigy,
    "schedule_free_adamw": schedulefree.AdamWScheduleFree,
    "schedule_free_sgd": schedulefree.SGDScheduleFree,
    "soap": pytorch_optimizer.SOAP,
}


def _options(row):
    if row.theirs is not None:
        return dict(row.theirs)
    spellings, options = _SPELLINGS.get(row.preset, {}), {}
    for ours, value in row.options.items():
        theirs = spellings.get(f"{row.name}.{ours}") or spellings.get(ours, ours)
        options.update(zip(theirs, value, strict=True) if isinstance(theirs, tuple) else {theirs: value})
    return options


def _find(row, *modules):
    found = (
        getattr(module, name) for module in modules for name in dir(module) if name.lower() == row.source
    )
    return next(filter(callable, found))


def torch_optimizer_for(row, tensors):
    if row.preset == "authors":
        optimizer = AUTHORS[row.name](tensors, **_options(row))
        if row.name.startswith("schedule_free"):
            optimizer.train()
        return optimizer
    return _find(row, torch.optim if row.preset == "torch" else torch_optimizer)(tensors, **_options(row))


def torch_step(row, optimizer, gradients):
    for tensor, gradient in zip(optimizer.param_groups[0]["params"], gradients, strict=True):
        if gradient is not None:
            gradient = torch.tensor(gradient)
            gradient = gradient.to_sparse() if row.name == "sparseadam" else gradient
        tensor.grad = gradient
    # torch's Muon rounds to bfloat16 midway. Without that, its formula can be held to the common bound.
    with mock.patch.object(torch, "bfloat16", optimizer.param_groups[0]["params"][0].dtype):
        optimizer.step()


def in_torch(row, parameters, gradients, factors):
    tensors = [torch.tensor(values, requires_grad=True) for values in parameters]
    optimizer = torch_optimizer_for(row, tensors)
    lr = optimizer.defaults["lr"]
    for step, factor in zip(gradients, factors, strict=True):
        optimizer.param_groups[0]["lr"] = lr * factor
        torch_step(row, optimizer, step)
        yield [tensor.detach().numpy().copy() for tensor in tensors]


def has_one_rate(row):
    """optax's schedule-free functions take a number, and no schedule."""
    return row.preset == "optax" and row.name.startswith("schedule_free")


def in_optax(row, parameters, gradients, factors, *, lr):
    """optax has no default rate, so it is given ours."""
    options = _options(row)
    lr = options.pop("learning_rate", lr)
    with jax.enable_x64(True):
        rates = jax.numpy.array(factors) * lr
        rate = lr if has_one_rate(row) else lambda k: rates[k]
        optimizer = _find(row, optax, optax.contrib)(rate, **options)
        tree = list(map(jax.numpy.array, parameters))
        state = optimizer.init(tree)
        path = []
        update = (
            jax.jit(optimizer.update) if row.name == "muon" else optimizer.update
        )  # else it compiles each step
        for step in gradients:
            updates, state = update(list(map(jax.numpy.array, step)), state, tree)
            tree = optax.apply_updates(tree, updates)
            path.append(list(map(np.array, tree)))
    return path


def in_keras(row, parameters, gradients, factors):
    variables = [keras.Variable(values, dtype="float64") for values in parameters]
    optimizer = _find(row, keras.optimizers)(**_options(row))
    lr = float(optimizer.learning_rate)
    for step, factor in zip(gradients, factors, strict=True):
        optimizer.learning_rate = lr * factor
        optimizer.apply([None if values is None else torch.tensor(values) for values in step], variables)
        yield [variable.value.detach().numpy().copy() for variable in variables]


def configuration(row):
    """Keras's `get_config()`, or all the arguments of the optax function."""
    if row.preset == "keras":
        return _find(row, keras.optimizers)(**_options(row)).get_config()
    arguments = inspect.signature(_find(row, optax, optax.contrib)).parameters
    defaults = {
        name: each.default
        for name, each in arguments.items()
        if name not in ("learning_rate", "dtype_momentum", "clip_value_fn")
    }
    return {"name": row.name, **defaults, **_options(row)}
