"""The updates that torch lacks, on the CPU, beside their authors' packages or else pytorch-optimizer."""

import inspect
import time
import warnings
from functools import partial

import adopt
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch

from benchmarks.kernels import ADAM, Session, compare, label, torch_forms
from benchmarks.timing import report
from gradwire_workers.backends import select

BEYOND_TORCH = [
    ({"name": "ademamix"}, pytorch_optimizer.AdEMAMix),
    ({"name": "adopt"}, adopt.ADOPT),
    ({"name": "prodigy", "growth_rate": 1.0}, prodigyopt.Prodigy),  # One gradient for ever would overflow d.
    ({"name": "schedule_free_adamw"}, schedulefree.AdamWScheduleFree),
    ({"name": "schedule_free_sgd"}, schedulefree.SGDScheduleFree),
    ({"name": "lion", "cautious": True}, pytorch_optimizer.Lion),
]


def package_forms(kind, shapes, **options):
    """A step in each form that another package has of a rule."""
    forms = {}
    has_foreach = "foreach" in inspect.signature(kind).parameters
    for form in ("plain", "foreach") if has_foreach else ("plain",):
        tensors = [torch.randn(shape) for shape in shapes]
        for tensor in tensors:
            tensor.grad = torch.randn_like(tensor)
        optimizer = kind(tensors, **options, **({"foreach": form == "foreach"} if has_foreach else {}))
        if hasattr(optimizer, "train"):
            optimizer.train()
        forms[form] = optimizer.step
    return forms


def adam_then_average(size):
    """torch's fused Adam, and then the one pass of its `AveragedModel`."""
    step = torch_forms(ADAM, [(size,)], "cpu")["fused"]
    ((tensor,),) = (group["params"] for group in step.args[0][0].param_groups)
    average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
    averaged = tensor.clone()

    def both():
        step()
        average([averaged], [tensor], 1)

    return {"fused": both}


def elementwise(backend):
    def row(settings, size, shapes, kind):
        options = {name: value for name, value in settings.items() if name != "name"}
        forms = package_forms(kind, shapes, **options)
        work = Session(backend, settings, shapes).step
        compare(f"update: {label(settings)}", size, work, forms, 2.0, kind.__module__.partition(".")[0])

    for size in (1_000_000, 25_000_000):
        shown = f"{size // 10**6}M"
        for settings, kind in BEYOND_TORCH:
            row(settings, shown, [(size,)], kind)
        averaging = Session(backend, ADAM, [(size,)], ema=0.999)
        compare("update: adam with ema", shown, averaging.step, adam_then_average(size), 1.0)


def soap(backend):
    """Ten steps at a time, since one in ten renews the bases. A run is too long for many turns."""

    def ten(step):
        for _ in range(10):
            step()

    for size, count, calls in (("1M in 4", 4, 5), ("25M in 96", 96, 1)):
        shapes = [(512, 512)] * count
        steps = [
            Session(backend, {"name": "soap"}, shapes).step,
            package_forms(pytorch_optimizer.SOAP, shapes)["plain"],
        ]
        for step in steps * 2:  # the eigendecomposition, and then compilation
            step()
        timings = [mean_ms(partial(ten, step), calls) for step in steps]
        report("10 updates: soap", size, *timings, "pytorch_optimizer", 2.0)


def mean_ms(work, calls):
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return 1e3 * (time.perf_counter() - start) / calls


def main():
    warnings.filterwarnings("ignore", module="adopt")  # It calls what torch has deprecated.
    backend = select("numba", wait=True)
    elementwise(backend)
    soap(backend)


if __name__ == "__main__":
    main()
