from functools import partial

import pytest
import torch
from torch import optim
from torch.nn.functional import embedding

import gradwire
from tests.support.twins import held

TABLE = {"shapes": [(6, 3)]}


def look_up(optimizer, *batches):
    for rows in batches:
        optimizer.zero_grad()
        indices = torch.tensor(rows, dtype=torch.int64)
        embedding(indices, held(optimizer)[0], sparse=True).square().sum().backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    "make",
    [
        partial(optim.SGD, lr=0.1),
        partial(optim.SGD, lr=0.1, momentum=0.9),
        partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
        partial(optim.Adagrad, lr=0.1, lr_decay=0.5),
        partial(optim.SparseAdam, lr=0.1),
    ],
    ids=["sgd", "momentum", "nesterov", "adagrad", "sparseadam"],
)
def test_an_embedding_follows_torch(twins, make):
    pair = twins(make, **TABLE)
    for optimizer in pair:
        look_up(optimizer, [4, 1, 4], [], [0, 2])
    pair.check()
    pair.remote.load_state_dict(pair.local.state_dict())  # in which SGD's buffer is sparse
    for optimizer in pair:
        look_up(optimizer, [1, 5], [3])
    pair.check()


def test_only_the_rows_travel(twins, monkeypatch):
    ours, replies, step = twins(optim.SparseAdam, **TABLE).remote, [], gradwire.Session.step

    def spy(*arguments, **fields):
        assert not fields["parameters"]
        replies.append(step(*arguments, **fields))
        return replies[-1]

    monkeypatch.setattr(gradwire.Session, "step", spy)
    look_up(ours, [4, 1, 4], [1])
    assert [reply.rows["0"].tolist() for reply in replies] == [[1, 4], [1]]


def test_an_edit_to_a_row_outlives_steps_on_other_rows(twins):
    pair = twins(partial(optim.SparseAdam, lr=0.1), **TABLE)
    for optimizer in pair:
        look_up(optimizer, [0, 1])
        held(optimizer)[0].data[1] = 7
        look_up(optimizer, [0], [1, 2], [1])
    pair.check()


def test_a_gradient_that_is_sparse_by_element(twins):
    pair = twins(partial(optim.SGD, lr=0.1), **TABLE)
    for optimizer in pair:
        held(optimizer)[0].grad = torch.eye(6, 3, dtype=torch.float64).to_sparse()
        optimizer.step()
    pair.check()


def test_sparse_adam_refuses_one_that_is_not_sparse_by_rows(twins):
    ours = twins(optim.SparseAdam, **TABLE).remote
    held(ours)[0].grad = torch.eye(6, 3, dtype=torch.float64).to_sparse()
    with pytest.raises(gradwire.Invalid, match="sparse by rows"):
        ours.step()
