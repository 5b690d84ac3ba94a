"""A round of very many clients, and DiLoCo on four processes. Name `crowd` or `diloco` to run just that."""

import asyncio
import copy
import multiprocessing
import sys
import tempfile
import time

import numpy as np
import torch

import gradwire
import gradwire.torch
from benchmarks.federated import peak_mb
from benchmarks.timing import report
from tests.support.processes import Server, eventually

OUTER = {"lr": 0.7, "momentum": 0.9, "nesterov": True}
SITES = 4
EVERY = 20
ROUNDS = 8
_SPAWN = multiprocessing.get_context("spawn")


async def crowd_round(url, clients):
    """Each client reads its status and the parameters, and contributes. 50 are at work at a time."""
    async with gradwire.AsyncClient(url) as client:
        session = client.session("crowd")

        async def take_part(names):
            for name in names:
                round = await anext(session.rounds(name))
                await round.submit({"w": round.parameters["w"] + 1}, metrics={"loss": 1.0})

        start = time.perf_counter()
        await asyncio.gather(*(take_part(clients[first::50]) for first in range(50)))
        return 1e3 * (time.perf_counter() - start)


def crowd(count):
    """The second round's milliseconds, and the peak MB of the server and Redis."""
    clients = [f"site-{i}" for i in range(count)]
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server, server.client() as client:
        session = client.create(
            "crowd", parameters={"w": np.zeros(1000, np.float32)}, federation={"cohort": clients}
        )
        times = [asyncio.run(crowd_round(server.url, clients)) for _ in range(2)]
        assert (session.parameters()["w"] == 2).all()
        return times[-1], peak_mb(server.process.pid) + peak_mb(server.redis_process().pid)


def compare_crowds():
    (few_ms, few_mb), (many_ms, many_mb) = crowd(1000), crowd(10_000)
    report("a round of 10,000 clients", "1k", many_ms, few_ms, "one of 1,000", 1 / 12)
    print(f"  {many_ms / few_ms:.1f} times the time; {many_mb:.0f} MB against {few_mb:.0f}")


def transformer():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return torch.nn.Sequential(torch.nn.Embedding(50, 64), encoder, torch.nn.Linear(64, 50)).double()


def inner_optimizer(model):
    return torch.optim.AdamW(model.parameters(), 4e-4, betas=(0.9, 0.95), weight_decay=0.1)


def inner_steps(model, optimizer, site, version):
    data = torch.Generator().manual_seed(1000 * version + site)
    for _ in range(EVERY):
        tokens = torch.randint(50, (8, 16), generator=data)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % 50).backward()
        optimizer.step()


def diloco_site(url, session, site):
    model = transformer()
    optimizer = gradwire.torch.federated(
        inner_optimizer(model),
        session,
        model=model,
        every=EVERY,
        name=site,
        client=gradwire.Client(url),
        until_version=ROUNDS,
        optimizer={"name": "sgd", **OUTER},
        federation={"quorum": SITES},
    )
    while optimizer.site.round:
        inner_steps(model, optimizer, site, optimizer.site.round.version)


def diloco_in_one_process():
    shared = transformer()
    outer = torch.optim.SGD(shared.parameters(), **OUTER)
    models = [copy.deepcopy(shared) for _ in range(SITES)]
    inner = [*map(inner_optimizer, models)]
    for version in range(ROUNDS):
        for site, (model, optimizer) in enumerate(zip(models, inner, strict=True)):
            model.load_state_dict(shared.state_dict())
            inner_steps(model, optimizer, site, version)
        for name, parameter in shared.named_parameters():
            parameter.grad = parameter.detach() - sum(model.state_dict()[name] for model in models) / SITES
        outer.step()
    return gradwire.torch.tensors_of(shared)


def diloco_on_processes(server, session, kills_one):
    def start(site):
        process = _SPAWN.Process(target=diloco_site, args=(server.url, session, site))
        process.start()
        return process

    with server.client() as client:
        processes = [*map(start, range(SITES))]
        if kills_one:
            eventually(
                lambda: any(s["name"] == session and s["version"] >= 2 for s in client.sessions()), 300
            )
            processes[0].kill()
            processes[0] = start(0)
        for process in processes:
            process.join(600)
        assert [process.exitcode for process in processes] == [0] * SITES
        return client.session(session).parameters()


def compare_diloco():
    expected = diloco_in_one_process()
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        for label, kills_one in (("unbroken", False), ("one killed and restarted", True)):
            result = diloco_on_processes(server, label, kills_one)
            difference = max(abs(result[name] - tensor).max() for name, tensor in expected.items())
            print(f"DiLoCo, {label}: version {result.version}; differs from one process by {difference:.1e}")
            assert result.version == ROUNDS
            assert kills_one or difference < 1e-8  # The restarted site's inner optimizer starts afresh.


if __name__ == "__main__":
    for part in sys.argv[1:] or ["crowd", "diloco"]:
        {"crowd": compare_crowds, "diloco": compare_diloco}[part]()
