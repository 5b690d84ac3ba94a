import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradwire
from tests.support.processes import Server


@pytest.mark.parametrize(
    ("rule", "local"), [("adagrad", torch.optim.Adagrad), ("sparseadam", torch.optim.SparseAdam)]
)
def test_an_embedding_follows_torch(client, name, rule, local):
    rng = np.random.default_rng(0)
    table = torch.tensor(rng.normal(size=(20, 3)), requires_grad=True)
    session = client.create(
        name, optimizer={"name": rule, "lr": 0.1}, parameters={"e": table.detach().numpy()}
    )
    optimizer = local([table], lr=0.1)
    for count in (5, 30, 0, 1, 8):
        rows = rng.integers(20, size=count)
        values = rng.normal(size=(count, 3))
        stepped = session.step({"e": values}, rows={"e": rows})
        table.grad = torch.sparse_coo_tensor(rows[None], values, (20, 3), check_invariants=True)
        with torch.sparse.check_sparse_tensor_invariants():  # Else the tensors that it makes cause a warning.
            optimizer.step()
        assert stepped.rows["e"].tolist() == sorted(set(rows))
        np.testing.assert_allclose(stepped["e"], table.detach()[stepped.rows["e"]], rtol=1e-12)
    np.testing.assert_allclose(session.parameters()["e"], table.detach(), rtol=1e-12)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(-8, 8)), max_size=12))
def test_repeated_rows_are_summed_and_the_others_stay(client, updates):
    optimizer = {"name": "sgd", "lr": 1, "weight_decay": 1}
    session = client.create("sparse", optimizer=optimizer, parameters={"e": np.ones(6)}, if_exists="replace")
    session.step({"e": [value for _, value in updates]}, rows={"e": [row for row, _ in updates]})
    expected = [-sum(v for r, v in updates if r == row) if row in dict(updates) else 1 for row in range(6)]
    assert session.parameters()["e"].tolist() == expected


def test_read_returns_chosen_names_and_rows(client, http, name):
    parameters = {"e": np.arange(8.0).reshape(4, 2), "b": [9], "c": [0]}
    session = client.create(name, optimizer={"name": "sgd"}, parameters=parameters)
    reply = http.post(f"/v1/sessions/{name}/read", json={"names": ["b"], "rows": {"e": [3, 1, 3]}}).json()
    assert (reply["parameters"], reply["rows"]) == ({"b": [9], "e": [[2, 3], [6, 7]]}, {"e": [1, 3]})
    with pytest.raises(gradwire.Invalid, match="0 to 3"):
        session.read(rows={"e": [-1]})
    with pytest.raises(gradwire.Invalid, match="unknown tensor 'x'"):
        session.read(["x"])


def test_a_rule_for_whole_tensors_refuses_rows(client, name):
    session = client.create(name, optimizer={"name": "lamb"}, parameters={"e": np.ones((4, 2))})
    with pytest.raises(gradwire.Invalid, match="dense gradient"):
        session.step({"e": [[1, 1]]}, rows={"e": [0]})


def test_the_log_grows_with_the_rows_and_not_with_the_table(tmp_path):
    with Server(tmp_path) as server, server.client() as client:
        table = {"e": np.zeros((100_000, 16), np.float32)}
        session = client.create("table", optimizer={"name": "adagrad"}, parameters=table)
        before = server.redis().info("persistence")["aof_current_size"]
        for _ in range(10):
            session.step({"e": np.ones((100, 16), np.float32)}, rows={"e": np.arange(100)})
        assert server.redis().info("persistence")["aof_current_size"] - before < 10 * 2 * (100 * 16 * 4)
