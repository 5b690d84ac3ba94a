"""Drives a rule on a backend as the engine does."""

import math

import numpy as np

from gradwire_workers.backends import Update
from gradwire_workers.rules import Progress


def fetch(backend, arrays):
    outs = [np.empty(array.shape, array.dtype) for array in arrays]
    backend.download(arrays, outs)
    return outs


def put(backend, array):
    return backend.upload([array.copy()], [array.dtype])[0]


class Tensor:
    def __init__(self, backend, rule, values):
        self.backend, self.rule = backend, rule
        self.parameter = put(backend, np.asarray(values))
        self.slots = {}
        self.progress = Progress()

    def update(self, gradient, *, lr=None, step=None, limit=math.inf, noise=None, **options):
        rule, backend, dtype = self.rule, self.backend, self.parameter.dtype
        slots = rule.slots(self.parameter.shape)
        for name, slot in slots.items():
            if name not in self.slots:
                self.slots[name] = backend.new_state(slot, self.parameter)
        step = step or self.progress.steps + 1
        scalars, self.progress = rule.plan(self.progress, step, rule.lr if lr is None else lr)
        return Update(
            rule=rule,
            scalars=scalars,
            parameter=self.parameter,
            gradient=put(backend, np.asarray(gradient, dtype)),
            state=tuple(self.slots[name] for name in slots),
            limit=limit,
            noise=None if noise is None else put(backend, np.asarray(noise, dtype)),
            **options,
        )

    def step(self, gradient, **options):
        return self.backend.run([self.update(gradient, **options)])[0]

    @property
    def values(self):
        return fetch(self.backend, [self.parameter])[0]

    @property
    def state(self):
        return dict(zip(self.slots, fetch(self.backend, list(self.slots.values())), strict=True))

    @property
    def bits(self):
        return [array.tobytes() for array in (self.values, *self.state.values())]
