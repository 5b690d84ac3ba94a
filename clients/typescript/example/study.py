"""Trains one classifier with two Python sites and a web page. It starts a private server of its own."""

import argparse
import sys
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode

import numpy as np

import gradwire

PACKAGE = Path(__file__).resolve().parents[1]
SESSION = "three-discs"
CLASSES = 3


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def disc(label):
    """The points of one class, each with a 1 for the bias. site.js makes those of class 0 in the same way."""
    count = 60 + 20 * label
    n = np.arange(count)
    centre = np.exp(2j * np.pi * label / CLASSES)
    points = centre + 0.7 * np.sqrt(n / count) * np.exp(1j * n * np.pi * (3 - np.sqrt(5)))
    return np.stack([points.real, points.imag, np.ones(count)], axis=1)


def predict(weights, points):
    scores = np.exp(points @ weights.T)
    return scores / scores.sum(axis=1, keepdims=True)


def participate(url, token, label, rounds):
    points = disc(label)
    with gradwire.Client(url, api_key=token) as client:
        for round in client.session(SESSION).rounds(until_version=rounds):
            weights = round.parameters["weights"]
            round.report({"loss": -np.log(predict(weights, points)[:, label]).mean()}, weight=len(points))
            for _ in range(round.config["epochs"]):
                errors = predict(weights, points) - np.eye(CLASSES)[label]
                weights -= round.config["lr"] * errors.T @ points / len(points)
            round.submit({"weights": weights}, weight=len(points))


def study(client, origin, rounds):
    session = client.create(
        SESSION,
        parameters={"weights": np.zeros((CLASSES, 3))},
        federation={"quorum": CLASSES, "config": {"epochs": 5, "lr": 0.05}},
        metadata={"rounds": rounds},
    )
    for label in (1, 2):
        token = session.create_token(f"python-{label}")["token"]
        threading.Thread(target=participate, args=(client.url, token, label, rounds), daemon=True).start()
    link = {"url": client.url, "session": SESSION, "token": session.create_token("browser")["token"]}
    print(f"The dashboard is at {client.dashboard}")
    print(f"The Python sites are waiting. Open {origin}/example/#{urlencode(link)}", flush=True)

    weights = session.parameters(after=rounds - 1)["weights"]
    right = np.concatenate([predict(weights, disc(k)).argmax(axis=1) == k for k in range(CLASSES)])
    print(f"The model gets {right.mean():.0%} of all points right. Press Ctrl-C to end.", flush=True)
    threading.Event().wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    if not (PACKAGE / "dist/index.js").exists():
        sys.exit(f"The page needs the built client: run `npm ci && npm run build` in {PACKAGE}")
    pages = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietFiles, directory=PACKAGE))
    threading.Thread(target=pages.serve_forever, daemon=True).start()
    origin = f"http://127.0.0.1:{pages.server_port}"
    with gradwire.local(cors_origin=origin) as client, suppress(KeyboardInterrupt):
        study(client, origin, rounds)


if __name__ == "__main__":
    main()
