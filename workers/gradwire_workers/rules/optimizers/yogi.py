from typing import Any

import numpy as np

from gradwire_workers.rules.optimizers.adam import Adam
from gradwire_workers.rules.rule import Name
from gradwire_workers.rules.stages import Value
from gradwire_workers.runtime.schema import NonNegative

_FEDERATED = {"lr": 0.01, "betas": (0.9, 0.99), "bias_correction": False}


class Yogi(Adam):
    """Adam with a second moment that changes additively (Zaheer et al. 2018).

        v = v − (1 − β2)·sign(v − g²)·g²

    The rest is Adam's. FedYogi has no `bias_correction`; v starts at ε² in Reddi et al. 2021
    (`initial_accumulator_value` null) and at 0 in Flower.
    """

    names = (
        Name("yogi", "Adam with an additive second moment", optax={"initial_accumulator_value": 1e-6}),
        Name(
            "fedyogi",
            "Yogi as a federated server optimizer",
            paper=_FEDERATED | {"initial_accumulator_value": None},
            flower=_FEDERATED,
        ),
    )

    eps: NonNegative = 1e-3

    def second_moment(self, h: Any, g: Value, m: Value, v: Value) -> Value:
        square = g * g
        return v - h.gain2 * np.sign(v - square) * square
