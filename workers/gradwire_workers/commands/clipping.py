"""The norms of a step's gradients, and the factors by which norm clipping shrinks them."""

import math
import sys

from gradwire_workers.commands import checks
from gradwire_workers.session.arrays import Inputs
from gradwire_workers.session.state import Session
from gradwire_workers.session.strip import Strip


def factors(
    session: Session, inputs: Inputs, eps: float, strip: Strip | None
) -> tuple[float, dict[str, float]]:
    """The norm of all the gradients as they came, and each one's factor."""
    backend = inputs.backend
    given = inputs["gradients"]
    clip = session.policy.settings.clip
    norms = _norms(session, inputs, strip)
    total = _total(norms)
    if not clip or not (clip.norm or clip.global_norm):
        return total, {}
    if clip.value:
        gradients = inputs.on_device("gradients", session)
        clipped = {name: backend.xp.asarray(g.clip(-clip.value, clip.value)) for name, g in gradients.items()}
        norms = checks.norms(backend, "gradients", given, clipped)
    scales = [_factor(clip.norm, norm + eps) for norm in norms]
    shared = _factor(clip.global_norm, _total([s * n for s, n in zip(scales, norms, strict=True)]) + eps)
    return total, {name: scale * shared for name, scale in zip(given, scales, strict=True)}


def _norms(session: Session, inputs: Inputs, strip: Strip | None) -> list[float]:
    if strip:
        squares = inputs.backend.sum_squares_within(inputs.strip_on_device(strip), strip.sizes)
        if math.isfinite(sum(squares)):  # Otherwise the cause is found tensor by tensor.
            return list(map(math.sqrt, squares))
    return checks.norms(
        inputs.backend, "gradients", inputs["gradients"], inputs.on_device("gradients", session)
    )


def _total(norms: list[float]) -> float:
    # Sorted, so that the order of a request's names cannot change a bit.
    return min(math.hypot(*sorted(norms)), sys.float_info.max)


def _factor(limit: float | None, norm: float) -> float:
    return limit / norm if limit and norm > limit else 1.0
