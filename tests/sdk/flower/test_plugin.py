"""The example plug-in's q-FedAvg, round by round beside Flower's."""

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.serverapp.strategy import QFedAvg

from tests.sdk.flower.test_same_numbers import _identity, aggregator, ours, run  # noqa: F401
from tests.support.plugins import lay_out_example, on_path
from tests.support.processes import Server


def test_qfedavg_gives_flowers_models(tmp_path):
    lay_out_example(tmp_path / "site")
    with Server(tmp_path, env=on_path(tmp_path / "site")) as server, server.client() as client:
        for q in (0, 0.1, 3):
            expected, _ = run(
                QFedAvg(client_learning_rate=0.3, q=q, train_loss_key="loss", fraction_evaluate=0)
            )
            settings = aggregator("qfedavg", client_lr=0.3, q=q, metric="loss")
            actual, _ = run(ours(client, f"q-{q}", **settings))
            assert actual.keys() == expected.keys() and len(expected) > 2
            for number, model in expected.items():
                for name, tensor in model.items():
                    np.testing.assert_allclose(actual[number][name], tensor, rtol=0, atol=1e-12)
