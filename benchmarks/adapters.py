"""The steps of `AsyncClient`, torch and JAX beside `Client`'s: `python -m benchmarks.adapters [SIZE...]`."""

import argparse
import asyncio
import tempfile

import jax
import torch

import gradwire.jax
import gradwire.torch
from benchmarks import models
from benchmarks.timing import report, side_by_side, timed
from tests.support.processes import Server

_LARGEST_SLOWDOWN = 1.25
_OF_TORCH_ON_A_MODEL = 1.15
_STEPS_A_SNAPSHOT = 10  # of a large Adam session; turns of so many share the snapshots out evenly


def with_torch(client, tensors):
    named = [(name, torch.nn.Parameter(torch.tensor(array))) for name, array in tensors.items()]
    for name, parameter in named:
        parameter.grad = torch.from_numpy(tensors[name])
    return gradwire.torch.remote(torch.optim.Adam(named), "other", client=client).step


def with_jax(client, tensors):
    tree = jax.device_put(tensors)
    optimizer = gradwire.jax.remote(tree, "other", optimizer={"name": "adam"}, client=client)
    return lambda: jax.block_until_ready(optimizer.step(tree))


def with_asyncio(client, tensors):
    """Each step also starts and stops the event loop, which a real program would not."""
    client.create("other", optimizer={"name": "adam"}, parameters=tensors)
    session, loop = gradwire.AsyncClient(client.url).session("other"), asyncio.new_event_loop()
    return lambda: loop.run_until_complete(session.step(tensors))


def compare(work, size, adapter, seconds, target):
    tensors = models.tensors(size)
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
        plain = client.create("plain", optimizer={"name": "adam"}, parameters=tensors)
        steps = [adapter(client, tensors), lambda: plain.step(tensors)]
        for step in steps:
            timed(step, 0, least=1, warm_s=1.5)
        report(work, size, *side_by_side(steps, seconds, _STEPS_A_SNAPSHOT), "SDK step", target)
        for name in ("plain", "other"):
            client.session(name).delete()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=[*models.FLAT, "resnet18", "distilgpt2"])
    parser.add_argument("--seconds", type=float, default=6.0, help="how long each step is timed")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        compare("AsyncClient step", size, with_asyncio, arguments.seconds, 1 / _LARGEST_SLOWDOWN)
        slowdown = _LARGEST_SLOWDOWN if size in models.FLAT else _OF_TORCH_ON_A_MODEL
        compare("torch step", size, with_torch, arguments.seconds, 1 / slowdown)
        compare("JAX step", size, with_jax, arguments.seconds, None)


if __name__ == "__main__":
    main()
