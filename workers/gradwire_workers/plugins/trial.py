"""A short training run of one rule, on which the check compares backends and restarts."""

import math
from dataclasses import dataclass

import numpy as np

from gradwire.errors import Invalid
from gradwire_workers.backends import Backend, Update
from gradwire_workers.rules import Progress, Rule

_SHAPES = [(9, 9), (6, 4, 5), (130,), ()]


@dataclass
class Trial:
    """Minimizes half the squared distance from 1, with its arrays on the host between steps."""

    arrays: list[list[np.ndarray]]  # each parameter, and then its state
    progress: Progress

    @classmethod
    def start(cls, rule: Rule, dtype: type) -> Trial:
        random = np.random.default_rng(0)
        shapes = [shape for shape in _SHAPES if _takes(rule, shape)] or _SHAPES
        return cls([[np.asarray(random.normal(size=shape), dtype)] for shape in shapes], Progress())

    def after(self, steps: int, rule: Rule, backend: Backend, *, gradient_scale: float = 1.0) -> Trial:
        """The trial so many steps later. This one stays as it is."""
        trial = self
        for _ in range(steps):
            trial = trial._stepped(rule, backend, gradient_scale)
        return trial

    def _stepped(self, rule: Rule, backend: Backend, gradient_scale: float) -> Trial:
        step = self.progress.steps + 1
        scalars, progress = rule.plan(self.progress, step, rule.lr)
        random = np.random.default_rng(step)
        updates = []
        for parameter, *state in self.arrays:
            gradient = gradient_scale * (parameter - 1 + random.normal(0, 0.3, parameter.shape))
            given = [np.array(array) for array in (parameter, gradient, *state)]
            p, g, *slots = backend.upload(given, [parameter.dtype] * len(given))
            slots = slots or [backend.new_state(slot, p) for slot in rule.slots(p.shape).values()]
            updates.append(Update(rule, scalars, p, g, tuple(slots), math.inf))
        if not all(backend.run(updates)):
            raise FloatingPointError(f"step {step} is not finite on {backend.name}")
        arrays = []
        for update in updates:
            written = [update.parameter, *update.state]
            arrays.append([np.empty(array.shape, array.dtype) for array in written])
            backend.download(written, arrays[-1])
        return Trial(arrays, progress)

    @property
    def parameters(self) -> np.ndarray:
        return np.concatenate([own[0].ravel() for own in self.arrays])

    @property
    def loss(self) -> float:
        return float(np.square(self.parameters - 1.0, dtype=np.float64).sum() / 2)

    @property
    def bits(self) -> list[bytes]:
        return [array.tobytes() for own in self.arrays for array in own]


def _takes(rule: Rule, shape: tuple[int, ...]) -> bool:
    try:
        rule.slots(shape)
    except Invalid:
        return False
    return True
