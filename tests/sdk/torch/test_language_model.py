"""A real model, downloaded from Hugging Face: 82M parameters, with the embedding tied to the output."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from gradwire.torch import remote
from tests.support.processes import Server

MODEL = "distilbert/distilgpt2"
TEXT = "The server keeps the optimizer's state in Redis, so a run survives a restart."


def fine_tune(wrap, between_steps):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    assert model.lm_head.weight is model.transformer.wte.weight
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    named = list(model.named_parameters())
    groups = [
        {"params": [(name, p) for name, p in named if p.ndim > 1], "weight_decay": 0.1},
        {"params": [(name, p) for name, p in named if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = wrap(torch.optim.AdamW(groups, lr=5e-5))
    scheduler = get_linear_schedule_with_warmup(optimizer, 1, 5)
    losses = []
    for step in range(4):
        loss = model(tokens, labels=tokens).loss
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        between_steps(step)
    return [*losses, model(tokens, labels=tokens).loss.item()]


@pytest.mark.timeout(900)
def test_distilgpt2_follows_the_local_loss_across_a_crash(tmp_path):
    expected = fine_tune(lambda local: local, lambda _: None)
    assert expected[-1] < 0.7 * expected[0]

    with Server(tmp_path) as server, server.client(timeout_s=600, retry_s=600) as client:
        first = server.process.pid

        def crash(step):
            if step == 1:
                server.kill()
                server.start()

        losses = fine_tune(lambda local: remote(local, "gpt", client=client), crash)
        assert server.process.pid != first
        assert client.session("gpt").status()["step"] == 4
    assert losses == pytest.approx(expected, rel=1e-4)
