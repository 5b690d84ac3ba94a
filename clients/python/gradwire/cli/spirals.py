"""The demo's problem: a network with one hidden layer learns to tell three spirals apart."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gradwire.dtypes import Tensor

_CLASSES = 3
_HIDDEN = 48


@dataclass(frozen=True)
class Spirals:
    points: Tensor
    labels: Tensor

    @classmethod
    def draw(cls, count: int, rng: np.random.Generator, shares: Tensor | None = None) -> Spirals:
        """`shares` are the classes' probabilities."""
        labels = rng.choice(_CLASSES, count, p=shares)
        radius = rng.uniform(0.1, 1, count)
        angle = 2 * np.pi * labels / _CLASSES + 6 * radius + rng.normal(0, 0.15, count)
        return cls(2 * radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), labels)

    def evaluate(self, model: Mapping[str, Tensor]) -> tuple[dict[str, float], dict[str, Tensor]]:
        """The cross-entropy and accuracy, and the gradient of the first."""
        hidden = np.tanh(self.points @ model["hidden.weight"] + model["hidden.bias"])
        logits = hidden @ model["output.weight"] + model["output.bias"]
        log_chances = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        truth = np.eye(_CLASSES)[self.labels]
        error = (np.exp(log_chances) - truth) / len(truth)
        back = error @ model["output.weight"].T * (1 - hidden**2)
        metrics = {
            "loss": float(-(truth * log_chances).sum(axis=1).mean()),
            "accuracy": float((logits.argmax(axis=1) == self.labels).mean()),
        }
        return metrics, {
            "hidden.weight": self.points.T @ back,
            "hidden.bias": back.sum(axis=0),
            "output.weight": hidden.T @ error,
            "output.bias": error.sum(axis=0),
        }


def first_model(rng: np.random.Generator) -> dict[str, Tensor]:
    return {
        "hidden.weight": rng.normal(0, 1.5, (2, _HIDDEN)),
        "hidden.bias": rng.normal(0, 1.5, _HIDDEN),
        "output.weight": rng.normal(0, 0.02, (_HIDDEN, _CLASSES)),
        "output.bias": np.zeros(_CLASSES),
    }
