"""Round by round beside Flower's own strategies, with messages handed over in this process."""

import numpy as np
import pytest

pytest.importorskip("flwr")

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.server.strategy.aggregate import aggregate_bulyan, aggregate_krum
from flwr.serverapp import strategy as flower
from flwr.supercore.task_identity import TaskIdentity

from gradwire.flower import Strategy

NODES, ROUNDS = 7, 6


@pytest.fixture(autouse=True)
def _identity():
    """Flower makes no message outside a task."""
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def record(tensors):
    return ArrayRecord({name: Array(np.asarray(tensor)) for name, tensor in tensors.items()})


def tensors(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def initial(dtype=np.float64):
    rng = np.random.default_rng(0)
    return record({"w": rng.normal(size=(5, 4)).astype(dtype), "b": rng.normal(size=4).astype(dtype)})


def train(node, number, model):
    """Each node pulls the model towards an optimum of its own, with noise."""
    own, noise = np.random.default_rng(node), np.random.default_rng([node, number])
    return {
        name: (x + 0.3 * (own.normal(size=x.shape) - x) + 0.05 * noise.normal(size=x.shape)).astype(x.dtype)
        for name, x in model.items()
    }


class Nodes:
    """The part of a `Grid` that strategies use."""

    def __init__(self, train=train):
        self.train = train

    def get_node_ids(self):
        return range(1, NODES + 1)

    def push_messages(self, messages):
        self.sent = {str(index): message for index, message in enumerate(messages)}
        for message_id, message in self.sent.items():
            vars(message.metadata)["_message_id"] = message_id  # A real grid gives each its id.
        return list(self.sent)

    def pull_messages(self, message_ids):
        return [self.reply(self.sent[each], self.sent[each].metadata.dst_node_id) for each in message_ids]

    def reply(self, message, node):
        trained = self.train(
            node, message.content["config"]["server-round"], tensors(message.content["arrays"])
        )
        metrics = MetricRecord({"num-examples": 10 * node, "loss": 1 / node})
        return Message(RecordDict({"arrays": record(trained), "metrics": metrics}), reply_to=message)


def run(strategy, rounds=ROUNDS, start=None, nodes=None):
    """The model after each round, and the result."""
    models = {}
    result = strategy.start(
        nodes or Nodes(), start or initial(), rounds, evaluate_fn=lambda n, a: models.update({n: tensors(a)})
    )
    return models, result


def ours(client, name, **settings):
    return Strategy(name, settings, client=client, fraction_evaluate=0)


def preset(name, **settings):
    return {"optimizer": {"name": name, "preset": "flower", **settings}}


def aggregator(name, **settings):
    return {"federation": {"quorum": NODES, "aggregator": {"name": name, **settings}}}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 2e-5)])
@pytest.mark.parametrize(
    ("theirs", "options", "settings"),
    [
        ("FedAvg", {}, {}),
        (
            "FedAvgM",
            {"server_learning_rate": 0.7, "server_momentum": 0.9},
            preset("fedavgm", lr=0.7, momentum=0.9),
        ),
        ("FedAdam", {}, preset("fedadam")),
        (
            "FedAdam",
            {"eta": 0.03, "beta_1": 0.5, "tau": 0.1},
            preset("fedadam", lr=0.03, betas=[0.5, 0.99], eps=0.1),
        ),
        ("FedYogi", {}, preset("fedyogi")),
        ("FedAdagrad", {}, preset("fedadagrad")),
        ("FedMedian", {}, aggregator("median")),
        ("FedTrimmedAvg", {"beta": 0.3}, aggregator("trimmed_mean", trim=0.3)),
        ("Krum", {"num_malicious_nodes": 2}, aggregator("krum", attackers=2)),
        ("MultiKrum", {"num_malicious_nodes": 1, "num_nodes_to_select": 3}, aggregator("krum", keep=3)),
    ],
)
def test_every_round_matches_flower(client, name, theirs, options, settings, dtype, tolerance):
    expected, their_result = run(
        getattr(flower, theirs)(fraction_evaluate=0, **options), start=initial(dtype)
    )
    found, result = run(ours(client, name, **settings), start=initial(dtype))
    assert list(found) == list(range(ROUNDS + 1))
    for number, model in found.items():
        assert list(model) == ["w", "b"]
        for key, tensor in model.items():
            assert tensor.dtype == dtype
            np.testing.assert_allclose(tensor, expected[number][key], rtol=0, atol=tolerance)
    if "Krum" not in theirs:  # Flower's Krum averages only the metrics of the nodes that it selects
        loss = pytest.approx(their_result.train_metrics_clientapp[ROUNDS]["loss"])
        assert result.train_metrics_clientapp[ROUNDS]["loss"] == loss
        assert client.session(name).history()[-1]["metrics"] == {"loss": loss}


def test_bulyan_matches_flower_s_version_of_the_paper(client, name):
    found = run(ours(client, name, **aggregator("bulyan", attackers=1)), rounds=1)[0][1]
    results = [([*train(node, 1, tensors(initial())).values()], 1) for node in range(1, NODES + 1)]
    expected = aggregate_bulyan(results, 1, aggregate_krum, to_keep=0)
    for tensor, wanted in zip(found.values(), expected, strict=True):
        np.testing.assert_allclose(tensor, wanted, rtol=0, atol=1e-12)


def test_a_new_strategy_resumes_even_from_the_middle_of_a_round(client, name):
    unbroken = run(ours(client, f"{name}-unbroken", **preset("fedadam")))[0]
    run(ours(client, name, **preset("fedadam")), rounds=2)
    client.session(name).submit(parameters=tensors(initial()), client="1", base_version=2)
    resumed, result = run(ours(client, name, **preset("fedadam")))
    assert list(result.train_metrics_clientapp) == [3, 4, 5, 6]
    for key in "wb":
        np.testing.assert_allclose(resumed[ROUNDS][key], unbroken[ROUNDS][key], rtol=0, atol=1e-12)
    finished = run(ours(client, name, **preset("fedadam")))[1]
    np.testing.assert_equal(tensors(finished.arrays), resumed[ROUNDS])


def test_a_resumed_run_stops_early_by_its_own_round_numbers(client, name):
    def should_stop(number, result):
        asked.append((number, list(result.train_metrics_clientapp)))
        return number == 4

    asked = []
    run(ours(client, name), rounds=2)
    ours(client, name).start(Nodes(), initial(), ROUNDS, should_stop=should_stop)
    assert asked == [(3, [3]), (4, [3, 4])]
    assert client.session(name).status()["step"] == 4


def test_a_node_that_sends_nan_is_left_out(client, name):
    nodes = Nodes(lambda node, _, model: {k: x + (np.nan if node == 3 else 1) for k, x in model.items()})
    models = run(ours(client, name), rounds=1, nodes=nodes)[0]
    np.testing.assert_allclose(models[1]["w"], models[0]["w"] + 1)
    assert sorted(client.session(name).history()[-1]["participants"]) == list("124567")


def test_a_round_is_not_closed_on_one_of_several_nodes(client, name):
    nodes = Nodes(lambda node, _, model: {k: x + (1 if node == 3 else np.nan) for k, x in model.items()})
    run(ours(client, name), rounds=1, nodes=nodes)
    assert client.session(name).status()["version"] == 0


def test_a_run_of_one_node_goes_on(client, name):
    nodes = Nodes()
    nodes.get_node_ids = lambda: [1]
    strategy = Strategy(name, client=client, fraction_evaluate=0, min_train_nodes=1, min_available_nodes=1)
    run(strategy, rounds=2, nodes=nodes)
    assert client.session(name).status()["version"] == 2


def test_under_privacy_no_node_is_asked_for_its_scores(client, name):
    private = {"federation": {"privacy": {"clip_norm": 1, "noise_multiplier": 1}}}
    result = run(Strategy(name, private, client=client), rounds=1)[1]
    assert (result.train_metrics_clientapp, result.evaluate_metrics_clientapp) == ({}, {})


def with_flowers_privacy(strategy, noise):
    return flower.DifferentialPrivacyServerSideFixedClipping(strategy, noise, 0.5, NODES)


def test_flowers_privacy_wrapper_gives_its_own_numbers_and_resumes(client, name):
    wanted, _ = run(with_flowers_privacy(flower.FedAvg(fraction_evaluate=0), 0))
    run(with_flowers_privacy(ours(client, name), 0), rounds=2)
    models, _ = run(with_flowers_privacy(ours(client, name), 0), rounds=ROUNDS - 2)
    np.testing.assert_allclose(models[ROUNDS - 2]["w"], wanted[ROUNDS]["w"], atol=1e-12)


def test_under_a_wrapper_no_node_sees_an_aggregate_without_its_noise(client, name):
    noised, _ = run(with_flowers_privacy(ours(client, name), 5), rounds=1)
    np.testing.assert_array_equal(client.session(name).parameters()["w"], noised[1]["w"])

    dying = ours(client, name)
    dying.configure_evaluate = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(with_flowers_privacy(dying, 5), rounds=1)
    seen = []
    nodes = Nodes(lambda node, number, model: seen.append(model["w"]) or train(node, number, model))
    run(with_flowers_privacy(ours(client, name), 5), rounds=1, nodes=nodes)
    np.testing.assert_array_equal(seen[0], noised[1]["w"])
