"""Steps as deployments meet them: over TLS, after a restart, beside a large session. Arguments choose."""

import asyncio
import multiprocessing
import socket
import ssl
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import gradwire
from benchmarks import models, rival
from benchmarks.timing import durations_ms, report, side_by_side, summary, timed
from tests.support.processes import GRADWIRE, Server, environment
from tests.support.topologies import certificate

ADAM = {"name": "adam"}
_SPAWN = multiprocessing.get_context("spawn")


def stepper(client, name, gradients, **settings):
    session = client.create(name, optimizer=ADAM, parameters=gradients, if_exists="replace", **settings)
    return lambda: session.step(gradients)


def fill(connection, buffer):
    """False if the connection ends first."""
    rest = memoryview(buffer)
    while rest and (count := connection.recv_into(rest)):
        rest = rest[count:]
    return not rest


def echo(listener, cert, key, size):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(cert, key)
    buffer = bytearray(size)
    with tls.wrap_socket(listener.accept()[0], server_side=True) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while fill(connection, buffer):
            connection.sendall(buffer)


def echo_time(cert, key, size):
    buffer = bytearray(size)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = _SPAWN.Process(target=echo, args=(listener, cert, key, size))
        peer.start()
        plain = socket.create_connection(listener.getsockname())
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with ssl.create_default_context(cafile=cert).wrap_socket(
            plain, server_hostname="127.0.0.1"
        ) as sender:
            timing = timed(lambda: (sender.sendall(buffer), fill(sender, buffer)), 3)
        peer.join()
    return timing


def async_stepper(url, cert, gradients):
    session = gradwire.AsyncClient(url, ca_file=cert).session("bench")
    loop = asyncio.new_event_loop()
    return lambda: loop.run_until_complete(session.step(gradients))


def https(folder):
    cert, key = certificate(folder)
    steady = partial(timed, least=48, warm_s=3)
    for size in ("1M", "25M"):
        gradients = models.tensors(size)
        with (
            Server(folder, "--tls-cert", cert, "--tls-key", key) as server,
            server.client(ca_file=cert) as client,
        ):
            blocking = steady(stepper(client, "bench", gradients))
            awaiting = steady(async_stepper(server.url, cert, gradients))
        with Server(folder) as server, server.client() as client:
            plain = steady(stepper(client, "bench", gradients))
        bare = echo_time(cert, key, sum(tensor.nbytes for tensor in gradients.values()))
        bound_ms = bare.mean_ms + plain.mean_ms
        report("SDK step over HTTPS", size, blocking, bound_ms, "TLS echo + step", 1.0)
        report("AsyncClient step over HTTPS", size, awaiting, bound_ms, "TLS echo + step", 1.0)


def restart(folder):
    gradients = models.tensors("1k")
    with Server(folder) as server, server.client() as client:
        step = stepper(client, "bench", gradients)
        timed(step, 5)
        server.stop()
        server.start()
        first = summary(durations_ms(step, 2, 1))
    report("the first 2 s after a restart", "1k", first, rival.measure("1k", True), "the saving rival", 2.0)


def keep_stepping(url, ready):
    step = stepper(gradwire.Client(url), "large", {"w": np.ones(20_000_000, np.float32)})
    while step():
        ready.set()


def neighbour(folder):
    with Server(folder) as server, server.client() as client:
        step = stepper(client, "small", models.tensors("1k"))
        alone = timed(step, warm_s=4)
        ready = _SPAWN.Event()
        large = _SPAWN.Process(target=keep_stepping, args=(server.url, ready))
        large.start()
        try:
            ready.wait(60)
            report("a step beside one of 20M", "1k", timed(step), alone, "alone", 0.5)
        finally:
            large.kill()


def groups(folder):
    with Server(folder) as server, server.client() as client:
        creations = []
        steps = []
        for count in (2000, 200):
            gradients = {f"layer{i}": np.ones(37, np.float32) for i in range(count)}
            own = [{"match": [name], "optimizer": {"lr": 1e-3 / (1 + i)}} for i, name in enumerate(gradients)]
            creations.append(lambda g=gradients, own=own: stepper(client, "created", g, groups=own))
            steps.append(stepper(client, f"stepped-{count}", gradients, groups=own))
        timed(steps[1], 3)
        report("create with 2,000 groups", "74k", *side_by_side(creations, 2), "200", 1 / 12)
        report("step with 2,000 groups", "74k", *side_by_side(steps, 2), "200", 1 / 12)


def command(folder):
    with Server(folder) as server:
        runs = [[*GRADWIRE, "ls", "--url", server.url], [sys.executable, "-c", "import httpx, typer"]]
        calls = [
            lambda run=run: subprocess.run(run, env=environment(), check=True, capture_output=True)
            for run in runs
        ]
        report("gradwire ls", "", *side_by_side(calls, 3), "importing httpx and typer", 1 / 1.5)


if __name__ == "__main__":
    for measure in (https, restart, neighbour, groups, command):
        if measure.__name__ in (sys.argv[1:] or [measure.__name__]):
            with tempfile.TemporaryDirectory() as temporary:
                measure(Path(temporary))
