"""The torch and JAX steps beside the plain SDK step: `python -m benchmarks.adapters [SIZE...]`."""

import argparse
import tempfile

import jax
import torch

import gradwire.jax
import gradwire.torch
from benchmarks import models
from benchmarks.timing import report, side_by_side, timed
from tests.support.processes import Server

_LARGEST_SLOWDOWN = 1.25


def sdk(client, tensors):
    session = client.create("sdk", optimizer={"name": "adam"}, parameters=tensors)
    return session, lambda: session.step(tensors)


def with_torch(client, tensors):
    named = [(name, torch.nn.Parameter(torch.tensor(array))) for name, array in tensors.items()]
    for name, parameter in named:
        parameter.grad = torch.from_numpy(tensors[name])
    optimizer = gradwire.torch.remote(torch.optim.Adam(named), "torch", client=client)
    return optimizer.session, optimizer.step


def with_jax(client, tensors):
    tree = jax.device_put(tensors)
    optimizer = gradwire.jax.remote(tree, "jax", optimizer={"name": "adam"}, client=client)
    return optimizer.session, lambda: jax.block_until_ready(optimizer.step(tree))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=[*models.FLAT, *models.PUBLISHED])
    parser.add_argument("--seconds", type=float, default=8.0, help="how long each step is timed")
    arguments = parser.parse_args()
    for size in arguments.sizes:
        tensors = models.tensors(size)
        for work, adapter in (("torch step", with_torch), ("JAX step", with_jax)):
            with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
                sessions, steps = zip(adapter(client, tensors), sdk(client, tensors), strict=True)
                for step in steps:
                    timed(step, 0, least=1, warm_s=2)
                ours, plain = side_by_side(steps, arguments.seconds, least=9)
                report(work, size, ours, plain, "SDK step", 1 / _LARGEST_SLOWDOWN)
                for session in sessions:
                    session.delete()


if __name__ == "__main__":
    main()
