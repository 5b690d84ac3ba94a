"""Ten client processes learn scikit-learn's digits together, each from its own skewed mix of classes.

Start `gradwire serve`, then run `python examples/federated.py [PLOT]`. It needs scikit-learn and matplotlib.
"""

import multiprocessing
import sys
import time

import digits
import numpy as np
from matplotlib.figure import Figure

import gradwire

CLIENTS, ROUNDS = 10, 20
STRAGGLERS, DELAY_S = {0, 1, 2}, 0.25
BAD = {8, 9}

EVERYONE = {"quorum": CLIENTS}
WITH_STRAGGLERS = {
    "FedAvg": {"federation": EVERYONE},
    "FedAdam": {"federation": EVERYONE, "optimizer": {"name": "fedadam", "lr": 0.03}},
    "FedBuff": {"federation": {"mode": "buffered", "quorum": 5}},
}
WITH_BAD_CLIENTS = {
    "mean": {"federation": EVERYONE},
    "median": {"federation": {**EVERYONE, "aggregator": {"name": "median"}}},
}


def shard(index):
    """The rows of one client. Each class is split in shares drawn from Dirichlet(1)."""
    rng = np.random.default_rng(0)
    shares = rng.dirichlet([1] * CLIENTS, size=10)
    return np.flatnonzero([rng.choice(CLIENTS, p=shares[label]) == index for label in digits.TRAIN_Y])


def participate(name, index, last_version, slow, bad):
    rows, rng = shard(index), np.random.default_rng(index)
    with gradwire.Client() as client:
        for round in client.session(name).rounds(f"client-{index}", until_version=last_version):
            weights = dict(round.parameters)
            for batch in rng.choice(rows, (10, 16)):
                loss, slopes = digits.loss_and_gradients(
                    weights, digits.TRAIN_X[batch], digits.TRAIN_Y[batch]
                )
                weights = {key: weights[key] - 0.2 * slopes[key] for key in weights}
            if bad:  # it reports five times its progress, backwards
                weights = {key: base - 5 * (weights[key] - base) for key, base in round.parameters.items()}
            time.sleep(DELAY_S if slow else DELAY_S / 10)
            round.submit(weights, weight=len(rows), metrics={"loss": loss})


def experiment(client, label, settings, slow=(), bad=()):
    """Runs one session, and returns the seconds, version and test accuracy of each model that it saw."""
    name = f"digits-{label.lower()}"
    last = ROUNDS * (4 if label == "FedBuff" else 1)  # its versions come faster, from fewer clients
    session = client.create(name, parameters=digits.initial_weights(), if_exists="replace", **settings)
    processes = [
        multiprocessing.Process(target=participate, args=(name, i, last, i in slow, i in bad), daemon=True)
        for i in range(CLIENTS)
    ]
    for process in processes:
        process.start()
    curve, version, started = [], -1, time.monotonic()
    while version < last:
        weights = session.parameters(after=version, timeout_s=120)
        version = weights.version
        accuracy = (digits.forward(weights, digits.TEST_X)[1].argmax(1) == digits.TEST_Y).mean()
        session.report({"accuracy": accuracy}, version=version)
        curve.append((time.monotonic() - started, version, 100 * accuracy))
    for process in processes:
        process.join()
    print(f"{label}: {accuracy:.1%} after {version} versions, in {curve[-1][0]:.1f} s")
    return np.transpose(curve)


def main(path="federated.png"):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    with gradwire.Client() as client:
        for label, settings in WITH_STRAGGLERS.items():
            seconds, _, accuracy = experiment(client, label, settings, slow=STRAGGLERS)
            left.plot(seconds, accuracy, label=label)
        for (label, settings), colour in zip(WITH_BAD_CLIENTS.items(), ("C3", "C4"), strict=True):
            _, versions, accuracy = experiment(client, label, settings, bad=BAD)
            right.plot(versions, accuracy, colour, label=label)
    left.set(title="3 of 10 clients are slow", xlabel="seconds", ylabel="test accuracy, %", ylim=(0, 100))
    right.set(title="2 of 10 clients push the wrong way", xlabel="round", xticks=range(0, ROUNDS + 1, 5))
    for axes in (left, right):
        axes.legend(loc="center right")
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
