"""Three real ranks over gloo on loopback. Run as a script, this file is one of them."""

import copy
import sys
from contextlib import ExitStack
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.functional import embedding

import gradwire
from gradwire.torch import remote
from tests.support.paths import ROOT
from tests.support.processes import Process
from tests.support.twins import assert_follows, held, parameters, train

WORLD = 3
adam = partial(optim.Adam, lr=0.1)


def data_parallel(rank, name):
    torch.manual_seed(0)
    model = nn.Linear(3, 2, dtype=torch.float64)
    local, batches = copy.deepcopy(model), torch.randn(4, WORLD, 5, 3, dtype=torch.float64)
    model.bias.data += rank
    ours, expected = remote(adam(model.parameters()), name), adam(local.parameters())
    parallel = nn.parallel.DistributedDataParallel(model)  # which copies rank 0's weights
    for batch in batches:
        for optimizer, output in ((ours, parallel(batch[rank])), (expected, local(batch))):
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()
            held(optimizer)[0].data.clamp_(-0.3, 0.3)
        assert_follows(ours, expected)
    if rank == 1:  # one rank alone may save
        torch.testing.assert_close(ours.state_dict()["state"], expected.state_dict()["state"])
    assert ours.steps == ours.session.status()["step"] == 4


def gradients_that_differ(rank, name):
    def loss(optimizer, of):
        table, dense, rare = held(optimizer)
        rows = embedding(torch.tensor([of, 3]), table, sparse=True).square().sum() if of else 0
        return rows + (dense * of).sum() + (rare.square().sum() if of == 2 else 0)

    ours, expected = remote(optim.SGD(parameters(), lr=0.1), name), optim.SGD(parameters(), lr=0.1)
    for _ in range(2):
        loss(ours, rank).backward()
        (sum(loss(expected, of) for of in range(WORLD)) / WORLD).backward()
        for optimizer in (ours, expected):
            optimizer.step()
            optimizer.zero_grad()
    assert_follows(ours, expected)


def errors_reach_every_rank(rank, name):
    ours, expected = remote(adam(parameters()), name), adam(parameters())
    with pytest.raises(gradwire.AlreadyExists):
        remote(adam(parameters()), name)
    held(ours)[0].grad = torch.full_like(held(ours)[0], torch.nan)
    with pytest.raises(gradwire.NotFinite):
        ours.step()
    if rank == 2:
        held(ours)[1].data += 1
    with pytest.raises(gradwire.Conflict, match="different values of '1'"):
        train(ours, [0])
    ours.pull()
    for optimizer in (ours, expected):
        train(optimizer, [0])
    assert_follows(ours, expected)


def resume_load_and_add(rank, name):
    expected = adam(parameters())
    for optimizer in (remote(adam(parameters()), name), expected):
        train(optimizer, range(2))
    ours = remote(adam(parameters(seed=rank)), name, if_exists="resume")
    ours.load_state_dict(expected.state_dict())
    for optimizer in (ours, expected):
        optimizer.add_param_group({"params": parameters([(2,)], seed=9), "lr": 0.5})
        train(optimizer, range(2, 4))
    assert_follows(ours, expected)


def sessions_of_their_own(rank, name):
    team = rank % 2
    optimizers = [adam(parameters(seed=team)), remote(adam(parameters(seed=team)), f"{name}-{team}")]
    if rank == 2:
        optimizers.append(remote(adam(parameters(seed=team)), name, distributed=False))
    for optimizer in optimizers:
        train(optimizer, range(2 + team))
        assert_follows(optimizer, optimizers[0])
    assert optimizers[1].session.status()["step"] == 2 + team


SCENARIOS = [
    *(data_parallel, gradients_that_differ, errors_reach_every_rank),
    *(resume_load_and_add, sessions_of_their_own),
]


@pytest.fixture(scope="module")
def outputs(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    env = {"GRADWIRE_URL": server.url, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        command = [sys.executable, "-m", "tests.sdk.torch.test_distributed", folder / "store"]
        ranks = [stack.enter_context(Process([*command, r], folder / f"{r}.log", env)) for r in range(WORLD)]
        for rank in ranks:
            rank.process.wait(280)
    return [rank.output() for rank in ranks]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_rank_passes(outputs, scenario):
    assert all(f"passed {scenario.__name__}" in output for output in outputs), "\n".join(outputs)


if __name__ == "__main__":
    store, rank = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=200), WORLD, rank)
    for scenario in SCENARIOS:
        scenario(rank, scenario.__name__)
        print("passed", scenario.__name__, flush=True)
    dist.barrier()
    dist.destroy_process_group()
