"""Times the update alone, beside torch's fastest form of each rule: `python benchmarks/kernels.py [device]`.

Figures are means in float32. A step of ours includes planning it and describing each tensor's update, as
torch's includes its Python. The share of copy bandwidth, and rows marked "run", are for `Backend.run` alone.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from ml_dtypes import bfloat16

from gradwire_workers.backends import Backend, Update, select
from gradwire_workers.backends.threads import CORES
from gradwire_workers.rules import Progress, resolve

F32 = np.dtype(np.float32)
TORCH = {name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
ELEMENTWISE: list[dict[str, Any]] = [
    {"name": "sgd"},
    {"name": "sgd", "momentum": 0.9},
    {"name": "adam", "amsgrad": True},
    *({"name": name} for name in ("adam", "adamw", "adagrad", "adadelta", "rmsprop", "adamax", "nadam")),
    *({"name": name} for name in ("radam", "asgd", "rprop", "lion", "yogi", "adabelief", "ftrl")),
    *({"name": name} for name in ("qhm", "qhadam", "aggmo")),
]
ADAM = {"name": "adam"}
_GPT2_LAYER = [768, 768, 768 * 2304, 2304, 768 * 768, 768, 768, 768, 768 * 3072, 3072, 3072 * 768, 768]
GPT2 = [(size,) for size in (50257 * 768, 1024 * 768, *_GPT2_LAYER * 12, 768, 768)]

Shapes = Sequence[tuple[int, ...]]


def mean_ms(work: Callable[[], object], seconds: float = 0.3) -> float:
    for _ in range(7):  # past compilation, and past the steps that RAdam does not rectify
        work()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or calls < 5:
        work()
        calls += 1
    return 1e3 * elapsed / calls


class Session:
    """Tensors on a backend, stepped as the engine steps them."""

    def __init__(self, backend: Backend, settings: dict[str, Any], shapes: Shapes) -> None:
        self.backend, self.rule, self.progress = backend, resolve(settings), Progress()
        random = backend.xp.random.default_rng(0)
        self.parameters = [backend.full(shape, 0, F32) for shape in shapes]
        self.gradients = [backend.full(shape, 0, F32) for shape in shapes]
        with backend.device():
            for array in self.parameters + self.gradients:
                array[...] = random.standard_normal(array.shape, dtype=F32)
        self.states = [
            tuple(backend.full(*slot, F32) for slot in self.rule.slots(shape).values()) for shape in shapes
        ]

    def updates(self, scale: float | None = None) -> list[Update]:
        rule = self.rule
        scalars, self.progress = rule.plan(self.progress, self.progress.steps + 1, rule.lr)
        return [
            Update(rule, scalars, parameter, gradient, state, math.inf, None, scale)
            for parameter, gradient, state in zip(self.parameters, self.gradients, self.states, strict=True)
        ]

    def step(self, scale: float | None = None) -> None:
        if not all(self.backend.run(self.updates(scale))):
            raise ArithmeticError(f"{self.rule.name} overflowed, so its time means nothing")

    def clipped_step(self) -> None:
        self.step(min(1, 1 / (math.sqrt(sum(self.backend.sum_squares(self.gradients))) + self.rule.clip_eps)))


def torch_ms(
    settings: dict[str, Any], shapes: Shapes, device: str, clip: bool = False, sessions: int = 1
) -> float:
    """The time of torch's fastest form, or NaN if torch lacks the rule."""
    options = dict(settings)
    if (kind := TORCH.get(options.pop("name"))) is None:
        return math.nan
    groups = [[torch.randn(shape, device=device) for shape in shapes] for _ in range(sessions)]
    for tensor in (tensor for group in groups for tensor in group):
        tensor.grad = torch.randn_like(tensor)

    def step(optimizers: list[Any]) -> None:
        for group, optimizer in zip(groups, optimizers, strict=True):
            if clip:
                torch.nn.utils.clip_grad_norm_(group, 1.0, foreach=True)
            optimizer.step()
        if device != "cpu":
            torch.cuda.synchronize(device)

    times: list[float] = []
    for form in ({"fused": True}, {"foreach": True}, {"foreach": False}, {}):
        if not form and times:
            break
        try:
            times.append(mean_ms(partial(step, [kind(group, **options, **form) for group in groups])))
        except (TypeError, RuntimeError):
            continue  # torch has no such form of this rule on this device
    return min(times)


def label(settings: dict[str, Any]) -> str:
    return " ".join([settings["name"], *(name for name in settings if name != "name")])


def versus(work: str, ours: float, theirs: float) -> str:
    rival = "" if math.isnan(theirs) else f"  torch {theirs:9.3f} ms  {theirs / ours:5.1f}×"
    return f"{work:44}{ours:9.3f} ms{rival}"


def cpu_rows(backend: Backend) -> Iterator[str]:
    for size in (1_000_000, 25_000_000):
        for settings in ELEMENTWISE:
            ours = mean_ms(Session(backend, settings, [(size,)]).step)
            yield versus(f"{label(settings)}, {size // 10**6}M", ours, torch_ms(settings, [(size,)], "cpu"))


def gpu_rows(backend: Backend) -> Iterator[str]:
    source, target = (torch.randn(1 << 29, device=backend.name) for _ in range(2))

    def copy(move: Callable[[], object]) -> None:
        move()
        torch.cuda.synchronize(backend.name)

    # The driver's copy is not always as fast as a kernel that reads and writes the same bytes.
    moves = partial(target.copy_, source), partial(torch.neg, source, out=target)
    bytes_per_ms = 2 * source.nbytes / min(mean_ms(partial(copy, move)) for move in moves)
    yield f"copy bandwidth {bytes_per_ms / 1e6:.0f} GB/s"
    for settings in ELEMENTWISE:
        session = Session(backend, settings, GPT2)
        moved = sum(array.nbytes for array in session.parameters) * (3 + 2 * len(session.states[0]))
        share = moved / bytes_per_ms / mean_ms(partial(backend.run, session.updates()))
        row = versus(
            f"{label(settings)}, 124M in 148", mean_ms(session.step), torch_ms(settings, GPT2, backend.name)
        )
        yield f"{row:84}{share:5.0%} of copy bandwidth"
    sessions = [Session(backend, ADAM, [(10_000,)]) for _ in range(1000)]
    theirs = torch_ms(ADAM, [(10_000,)], backend.name, sessions=1000)

    def batch() -> list[Update]:
        return [update for session in sessions for update in session.updates()]

    yield versus("adam, 1,000 sessions of 10k", mean_ms(lambda: backend.run(batch())), theirs)
    yield versus("adam, 1,000 sessions of 10k, run", mean_ms(partial(backend.run, batch())), theirs)


def common_rows(backend: Backend, device: str) -> Iterator[str]:
    shapes = [(160_000,)] * 160
    ours = mean_ms(Session(backend, ADAM, shapes).clipped_step)
    yield versus("adam with norm clipping, 25M in 160", ours, torch_ms(ADAM, shapes, device, clip=True))
    for name in ("lamb", "lars", "adafactor", "muon"):
        settings, matrices = {"name": name}, [(512, 512)] * 8
        ours = mean_ms(Session(backend, settings, matrices).step)
        # torch's Muon multiplies in bfloat16, which takes minutes on a CPU that has to emulate it.
        theirs = math.nan if (name, device) == ("muon", "cpu") else torch_ms(settings, matrices, device)
        yield versus(f"{name}, 8 of 512 × 512", ours, theirs)

    def through(session: Session, gradients: list[np.ndarray], outs: list[np.ndarray]) -> None:
        session.gradients = backend.upload(gradients, [F32] * len(gradients))
        backend.sum_squares(session.gradients)
        session.step()
        backend.download(session.parameters, outs)

    large = [(25_000_000, 1, dtype) for dtype in (F32, np.dtype(np.float16), np.dtype(bfloat16))]
    for size, count, dtype in [(1000, 1, F32), (100, 5000, F32), (1_000_000, 1, F32), *large]:
        gradients, outs = ([np.full(size, 0.1, dtype) for _ in range(count)] for _ in range(2))
        ours = mean_ms(partial(through, Session(backend, ADAM, [(size,)] * count), gradients, outs))
        yield versus(f"in, check, adam, out: {count} of {size:,} {dtype}", ours, math.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="auto", help="auto, cuda[:N], numba or numpy")
    backend = select(parser.parse_args().device, wait=True)
    device = "cpu" if backend.xp is np else backend.name
    print(f"{backend.name} ({backend.reason}), {CORES} cores, torch {torch.__version__}")
    for rows in (cpu_rows(backend) if device == "cpu" else gpu_rows(backend), common_rows(backend, device)):
        for row in rows:
            print(row, flush=True)


if __name__ == "__main__":
    main()
