"""Keeping a version, rewinding, and marking each iteration: `python -m benchmarks.versions [MODEL...]`."""

import os
import sys
import tempfile
import time
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
import transformers

import gradwire.torch
from benchmarks import models
from benchmarks.timing import report, summary, timed
from tests.support.processes import Server

_SECONDS = 6.0


def keep_and_rewind(folder):
    with Server(folder) as server, server.client() as client:
        small, large = models.tensors("1k"), models.tensors("25M")
        reference = client.create("small", optimizer="adam", parameters=small)
        session = client.create("large", optimizer="adam", parameters=large, keep={"last": 1})
        session.step(large)
        keeping = timed(lambda: session.keep("best"), 2, 100)
        report(
            "keeping a version",
            "25M",
            keeping,
            timed(lambda: reference.step(small), 2, 100),
            "a 1k step",
            0.5,
        )
        session.forget("best")
        rewinds, recoveries = [], []
        for _ in range(3):
            for _ in range(8):
                version = session.step(large).version
            server.kill()
            started = time.perf_counter()
            server.start()
            session.read([next(iter(large))])
            recovered = time.perf_counter()
            session.rewind(version - 1)
            recoveries.append(1e3 * (recovered - started))
            rewinds.append(1e3 * (time.perf_counter() - recovered))
        report(
            "a rewind by one version",
            "25M",
            summary(rewinds),
            summary(recoveries),
            "recovery after kill -9",
            1,
        )


def network(name):
    if name == "resnet18":
        return transformers.ResNetModel(
            transformers.ResNetConfig(depths=[2] * 4, layer_type="basic", hidden_sizes=[64, 128, 256, 512])
        )
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))


def iteration(model, optimizer, after):
    """A forward and backward pass on a small batch, the step, and then `after`."""
    is_text = isinstance(model, transformers.GPT2LMHeadModel)
    batch = torch.randint(1000, (2, 64)) if is_text else torch.randn(8, 3, 128, 128)
    optimizer.zero_grad()
    model(batch)[0].square().mean().backward()
    optimizer.step()
    after()


def save(model, optimizer, path):
    with open(f"{path}.part", "wb") as file:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(f"{path}.part", path)


class AsyncSaver:
    """One checkpoint is under way at a time, as torch's tutorial has it."""

    def __init__(self, model, optimizer, folder):
        self._state = lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        self._folder, self._pending = folder, None

    def __call__(self):
        self.wait()
        self._pending = dcp.async_save(self._state(), checkpoint_id=self._folder, no_dist=True)

    def wait(self):
        if self._pending:
            self._pending.result()


def marking(name, folder):
    model = network(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def loop(after):
        return timed(partial(iteration, model, optimizer, after), _SECONDS, 30, warm_s=2)

    plain = loop(lambda: None)
    saving = loop(partial(save, model, optimizer, f"{folder}/saved"))
    saver = AsyncSaver(model, optimizer, f"{folder}/dcp")
    in_background = loop(saver)
    saver.wait()
    with Server(folder) as server, server.client() as client:
        gradwire.torch.remote(optimizer, name, model=model, client=client).track()
        marked = loop(optimizer.mark)
        optimizer.session.delete()
    report("a local iteration that saves nothing", name, plain)
    for rival, timing in (("torch.save", saving), ("async_save", in_background)):
        report(
            "added by mark()",
            name,
            marked.mean_ms - plain.mean_ms,
            timing.mean_ms - plain.mean_ms,
            f"added by {rival}",
            2,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        keep_and_rewind(scratch)
        for each in sys.argv[1:] or models.PUBLISHED:
            marking(each, scratch)
