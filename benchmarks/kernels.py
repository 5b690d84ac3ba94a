"""Times the update alone, beside torch's fastest form of each rule: `python -m benchmarks.kernels [DEVICE]`.

Figures are in float32. A step of ours includes planning it and describing each tensor's update, as torch's
includes its Python. Rows marked "launch" leave the planning out.
"""

import argparse
import asyncio
import math
import time
from functools import partial

import numpy as np
import torch

from benchmarks.timing import report, side_by_side, timed
from gradwire_workers.backends import Update, select
from gradwire_workers.backends.cpu.threads import CORES
from gradwire_workers.engine.compute import Compute
from gradwire_workers.engine.turns import Turns
from gradwire_workers.rules import Progress, from_key, resolve
from gradwire_workers.runtime import garbage

F32 = np.dtype(np.float32)
TORCH = {name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
ELEMENTWISE = [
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
GPT2_MATRICES = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12
# Small, since torch's Muon multiplies in bfloat16, which most CPUs emulate slowly.
CPU_MATRICES = {"8 of 128x256": [(128, 256)] * 8}


def briefly(work):
    for _ in range(7):  # past compilation, and past the steps that RAdam does not rectify
        work()
    return timed(work, 0.25, least=5, warm_s=0.02)


class Session:
    """Tensors on a backend, stepped as the engine steps them."""

    def __init__(self, backend, settings, shapes, ema=None):
        self.backend = backend
        self.rule = from_key(resolve(settings).key)
        self.progress = Progress()
        random = backend.xp.random.default_rng(0)
        self.parameters = [backend.full(shape, 0, F32) for shape in shapes]
        self.gradients = [backend.full(shape, 0, F32) for shape in shapes]
        with backend.device():
            for array in self.parameters + self.gradients:
                array[...] = random.standard_normal(array.shape, dtype=F32)
        self.states = [
            tuple(backend.new_state(slot, p) for slot in self.rule.slots(p.shape).values())
            for p in self.parameters
        ]
        self.averages = [backend.full(shape, 0, F32) if ema else None for shape in shapes]
        self.share = 1 - ema if ema else 0.0

    def updates(self, scale=None):
        rule = self.rule
        scalars, self.progress = rule.plan(self.progress, self.progress.steps + 1, rule.lr)
        return [
            Update(rule, scalars, p, g, state, math.inf, None, scale, None, None, average, self.share, self)
            for p, g, state, average in zip(
                self.parameters, self.gradients, self.states, self.averages, strict=True
            )
        ]

    def step(self, scale=None):
        if not all(self.backend.run(self.updates(scale))):
            raise ArithmeticError(f"{self.rule.name} overflowed, so its time means nothing")

    def clipped_step(self):
        self.step(min(1, 1 / (math.sqrt(sum(self.backend.sum_squares(self.gradients))) + self.rule.clip_eps)))


def torch_forms(settings, shapes, device, clip=False, sessions=1):
    """A step in each form that torch has of the rule on this device."""
    options = dict(settings)
    if (kind := TORCH.get(options.pop("name"))) is None:
        return {}
    groups = [[torch.randn(shape, device=device) for shape in shapes] for _ in range(sessions)]
    for tensor in (tensor for group in groups for tensor in group):
        tensor.grad = torch.randn_like(tensor)

    def step(optimizers):
        for group, optimizer in zip(groups, optimizers, strict=True):
            if clip:
                torch.nn.utils.clip_grad_norm_(group, 1.0, foreach=True)
            optimizer.step()
        if device != "cpu":
            torch.cuda.synchronize(device)

    forms, switches = (
        {},
        {"fused": {"fused": True}, "foreach": {"foreach": True}, "plain": {"foreach": False}},
    )
    for form, switch in (switches if kind.__name__ != "Muon" else {"plain": {}}).items():
        try:
            forms[form] = partial(step, [kind(group, **options, **switch) for group in groups])
        except TypeError:
            continue
    return forms


def compare(work, size, ours, forms, target=None, package="torch"):
    """A `target` of "torch" is 1 where torch has a fused kernel, else 2."""
    if not forms:
        return report(work, size, briefly(ours))
    briefly(ours)
    best = min(forms, key=lambda form: briefly(forms[form]).mean_ms)
    if target == "torch":
        target = 1.0 if "fused" in forms else 2.0
    # The pause lets torch's threads stop spinning, which they would do on our time.
    timings = side_by_side([ours, forms[best]], 0.4, between=partial(time.sleep, 0.05))
    return report(work, size, *timings, f"{package} {best}", target)


def label(settings):
    return " ".join([settings["name"], *(name for name in settings if name != "name")])


def on_cpu(backend):
    for size in (1_000_000, 25_000_000):
        for settings in ELEMENTWISE:
            ours, forms = Session(backend, settings, [(size,)]).step, torch_forms(settings, [(size,)], "cpu")
            compare(f"update: {label(settings)}", f"{size // 10**6}M", ours, forms, "torch")


def on_gpu(backend):
    source, target = (torch.randn(1 << 29, device=backend.name) for _ in range(2))

    def copy(move):
        move()
        torch.cuda.synchronize(backend.name)

    # The driver's copy is not always as fast as a kernel that reads and writes the same bytes.
    moves = partial(target.copy_, source), partial(torch.neg, source, out=target)
    bytes_per_ms = 2 * source.nbytes / min(briefly(partial(copy, move)).mean_ms for move in moves)
    print(f"copy bandwidth {bytes_per_ms / 1e6:.0f} GB/s")
    for settings in ELEMENTWISE:
        session = Session(backend, settings, GPT2)
        moved = sum(array.nbytes for array in session.parameters) * (3 + 2 * len(session.states[0]))
        launch = briefly(partial(backend.run, session.updates()))
        report(f"launch: {label(settings)}", "124M in 148", launch, moved / bytes_per_ms, "copying", 0.9)
    compare(
        "update: adam",
        "124M in 148",
        Session(backend, ADAM, GPT2).step,
        torch_forms(ADAM, GPT2, backend.name),
    )

    sessions, compute = [Session(backend, ADAM, [(10_000,)]) for _ in range(1000)], Compute(backend, Turns())
    forms = {"fused": torch_forms(ADAM, [(10_000,)], backend.name, sessions=1000)["fused"]}
    planned, loop = [session.updates() for session in sessions], asyncio.new_event_loop()

    def launch(batch):
        loop.run_until_complete(compute.launch(batch))

    compare("launch: 1,000 sessions", "10k", partial(launch, planned), forms, 20.0)
    compare(
        "update: 1,000 sessions",
        "10k",
        lambda: launch([session.updates() for session in sessions]),
        forms,
        20.0,
    )


def on_either(backend, device):
    on_gpu = device != "cpu"
    shapes = [(160_000,)] * 160
    ours = Session(backend, ADAM, shapes).clipped_step
    forms = torch_forms(ADAM, shapes, device, clip=True)
    compare("update: adam, norm clipping", "25M in 160", ours, forms, 3.0 if on_gpu else None)
    models = {"8 of 512x512": [(512, 512)] * 8, "85M in 48": GPT2_MATRICES} if on_gpu else CPU_MATRICES
    for size, shapes in models.items():
        for name in ("lamb", "lars", "adafactor", "muon"):
            forms = torch_forms({"name": name}, shapes, device)
            compare(f"update: {name}", size, Session(backend, {"name": name}, shapes).step, forms, 1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="auto", help="auto, cuda[:N], numba or numpy")
    arguments = parser.parse_args()
    backend = select(arguments.device, wait=True)
    device = "cpu" if backend.xp is np else backend.name
    print(f"{backend.name} ({backend.reason}), {CORES} cores, torch {torch.__version__}")
    garbage.take_over()  # as a worker does
    (on_cpu if device == "cpu" else on_gpu)(backend)
    on_either(backend, device)


if __name__ == "__main__":
    main()
