"""Runs a training function in child processes, killing each with SIGKILL at a random moment."""

import os
import random
import signal
import time
import traceback
from contextlib import suppress

import gradwire


def until_finished(train, name, seed, most_s=0.06):
    """Returns the number of kills. Each comes soon after the session has moved, so the run advances."""
    rng = random.Random(seed)
    session = gradwire.Client().session(name)

    def step():
        with suppress(gradwire.NotFound):
            return max((record.get("step") or 0 for record in session.history()), default=0)
        return 0

    kills = 0
    while True:
        goal = step() + rng.randint(1, 3)
        child = os.fork()
        if not child:
            os.setpgrp()
            _run_and_exit(train)
        while not (ended := os.waitpid(child, os.WNOHANG))[0] and step() < goal:
            time.sleep(0.003)
        if not ended[0]:
            time.sleep(rng.uniform(0, most_s))
            os.killpg(child, signal.SIGKILL)
            ended = os.waitpid(child, 0)
        if not os.WIFSIGNALED(ended[1]):
            assert os.WEXITSTATUS(ended[1]) == 0
            return kills
        kills += 1


def once(train):
    child = os.fork()
    if not child:
        _run_and_exit(train)
    assert os.waitpid(child, 0)[1] == 0


def _run_and_exit(train):
    try:
        train()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
