"""Transformers' Trainer and Lightning: their own numbers, and the same bits however a run is interrupted."""

import itertools
import json
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import transformers

import gradwire
from tests.sdk.trainers.scripts import with_lightning, with_transformers
from tests.support.paths import ROOT


class Died(BaseException):
    pass


def dying(after):
    calls = itertools.count(1)

    def on_event(*_):
        if next(calls) == after:
            raise Died

    return on_event


def interrupted(train, lengths):
    """Runs it again and again, and lets each attempt see only so many events."""
    for length in itertools.islice(itertools.cycle(lengths), 60):
        with suppress(Died):
            return train(dying(length))
    raise AssertionError("the run makes no progress")


def assert_same(got, wanted, atol=0):
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name].astype(float), wanted[name].astype(float), 0, atol, err_msg=name)


def losses(session):
    return {
        record["step"]: record["metrics"]["loss"]
        for record in session.history()
        if "loss" in record["metrics"]
    }


class OnEvents(transformers.TrainerCallback):
    def __init__(self, on_event):
        self.on_event = on_event

    def on_step_end(self, *_, **__):
        self.on_event()

    on_evaluate = on_substep_end = on_step_end


def test_the_trainer_gives_its_own_numbers_and_resumes_exactly(client, name):
    local, plain = with_transformers(None)
    unbroken, _ = with_transformers(name)
    # The keys' bias has no true gradient, so Adam blows up its rounding.
    assert_same(
        *({k: v for k, v in each.items() if "c_attn.bias" not in k} for each in (unbroken, local)), 1e-4
    )
    logged = {line["step"]: line["loss"] for line in plain.state.log_history if "loss" in line}
    assert losses(client.session(name)) == pytest.approx(logged, abs=1e-4)

    broken = f"{name}-broken"
    resumed, trainer = interrupted(
        lambda on_event: with_transformers(broken, callbacks=[OnEvents(on_event)]), [4, 6]
    )
    assert_same(resumed, unbroken)
    assert (trainer.state.global_step, trainer.state.epoch) == (12, 3)
    assert losses(client.session(broken)) == losses(client.session(name))

    again, trainer = with_transformers(broken)
    assert_same(again, unbroken)
    assert trainer.state.global_step == client.session(broken).status()["step"] == 12


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [{}, {"data": "own generator", "val_check_interval": 2}, {"data": "stream"}, {"limit_train_batches": 4}],
    ids=str,
)
def test_lightning_gives_its_own_numbers_and_resumes_exactly(client, name, options):
    local, plain = with_lightning(None, **options)
    unbroken, _ = with_lightning(name, **options)
    assert_same(unbroken, local, 1e-5)
    history = client.session(name).history()
    assert history[-1]["metrics"]["val_loss"] == pytest.approx(
        plain.callback_metrics["val_loss"].item(), 1e-4
    )

    broken = f"{name}-broken"
    resumed, trainer = interrupted(
        lambda on_batch: with_lightning(broken, on_batch=on_batch, **options), [4, 5, 6]
    )
    assert_same(resumed, unbroken)
    assert (trainer.global_step, trainer.current_epoch) == (plain.global_step, 3)
    assert losses(client.session(broken)) == losses(client.session(name))
    assert_same(with_lightning(broken, **options)[0], unbroken)


def test_killed_at_random_moments_each_ends_as_an_unbroken_run(client):
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-m", "tests.sdk.trainers.scripts"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for script, kills in json.loads(done.stdout.splitlines()[-1]).items():
        killed = client.session(f"{script}-killed")
        assert kills >= 2
        assert_same(killed.parameters(), client.session(f"{script}-unbroken").parameters())
        steps = [record for record in killed.history() if "lr" in record]
        assert 12 <= len(steps) <= 12 + kills


def test_a_second_way_of_resuming_is_refused(name, tmp_path):
    _, trainer = with_transformers(None)
    trainer.args.output_dir = str(tmp_path)
    trainer._save_checkpoint(trainer.model, None)
    trainer.add_callback(gradwire.transformers.Callback(trainer, name))
    with pytest.raises(gradwire.Invalid, match="resume_from_checkpoint"):
        trainer.train(resume_from_checkpoint=True)
