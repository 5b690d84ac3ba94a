"""Trains a small network on scikit-learn's digits, with its optimizer in gradwire.

Start `gradwire serve`, then run `python examples/digits.py`. It needs scikit-learn.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gradwire

OPTIMIZER = {"name": "adamw", "lr": 0.01, "weight_decay": 0.01}

_images, _labels = load_digits(return_X_y=True)
TRAIN_X, TEST_X, TRAIN_Y, TEST_Y = train_test_split(_images / 16, _labels, test_size=0.25, random_state=0)


def initial_weights():
    rng = np.random.default_rng(0)
    return {
        "hidden.weight": rng.normal(0, (2 / 64) ** 0.5, (64, 64)),
        "hidden.bias": np.zeros(64),
        "output.weight": rng.normal(0, (1 / 64) ** 0.5, (64, 10)),
        "output.bias": np.zeros(10),
    }


def batches(epochs=20, size=64):
    rng = np.random.default_rng(1)
    for _ in range(epochs):
        for rows in np.array_split(rng.permutation(len(TRAIN_X)), len(TRAIN_X) // size):
            yield TRAIN_X[rows], TRAIN_Y[rows]


def forward(weights, images):
    hidden = np.maximum(images @ weights["hidden.weight"] + weights["hidden.bias"], 0)
    return hidden, hidden @ weights["output.weight"] + weights["output.bias"]


def loss_and_gradients(weights, images, labels):
    hidden, scores = forward(weights, images)
    log_p = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
    d_scores = (np.exp(log_p) - np.eye(10)[labels]) / len(labels)
    d_hidden = (d_scores @ weights["output.weight"].T) * (hidden > 0)
    return -log_p[np.arange(len(labels)), labels].mean(), {
        "hidden.weight": images.T @ d_hidden,
        "hidden.bias": d_hidden.sum(0),
        "output.weight": hidden.T @ d_scores,
        "output.bias": d_scores.sum(0),
    }


def train(client, name="digits"):
    """Returns the test accuracy. The losses are in the session's history."""
    weights = initial_weights()
    session = client.create(name, optimizer=OPTIMIZER, parameters=weights, if_exists="replace")
    for images, labels in batches():
        loss, gradients = loss_and_gradients(weights, images, labels)
        weights = session.step(gradients, metrics={"loss": loss})
    accuracy = (forward(weights, TEST_X)[1].argmax(1) == TEST_Y).mean()
    session.report({"accuracy": accuracy})
    return accuracy


if __name__ == "__main__":
    with gradwire.Client() as client:
        print(f"test accuracy: {train(client):.1%}")
