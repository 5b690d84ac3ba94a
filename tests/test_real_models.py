"""The main job, on real data and a published model."""

import re
import subprocess
import sys

import numpy as np
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

from examples import digits
from tests.support.paths import ROOT


def test_digits_reach_95_percent_along_the_local_optimizers_loss_curve(client, name):
    assert digits.train(client, name) >= 0.95

    weights = {
        key: torch.tensor(value, requires_grad=True) for key, value in digits.initial_weights().items()
    }
    optimizer, losses = torch.optim.AdamW(weights.values(), lr=0.01, weight_decay=0.01), []
    for images, labels in digits.batches():
        hidden = torch.relu(torch.tensor(images) @ weights["hidden.weight"] + weights["hidden.bias"])
        scores = hidden @ weights["output.weight"] + weights["output.bias"]
        loss = torch.nn.functional.cross_entropy(scores, torch.tensor(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    remote = [record["metrics"]["loss"] for record in client.session(name).history(after=0)]
    np.testing.assert_allclose(remote, losses, rtol=1e-8)


def test_the_published_resnet18_is_put_with_curl_and_steps_like_torch(server, client, name):
    file = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    session = client.create(name, optimizer={"name": "adamw", "lr": 0.001})
    curl = ["curl", "-fsS", "--noproxy", "*", "-T", file, "-H", "Content-Type: application/vnd.safetensors"]
    subprocess.run([*curl, f"{server.url}/v1/sessions/{name}/parameters"], check=True)

    start, model = safetensors.torch.load_file(file), safetensors.torch.load_file(file)
    trained = {key: t.clone() for key, t in model.items() if key.endswith(("weight", "bias"))}
    optimizer = torch.optim.AdamW(trained.values(), lr=0.001)
    torch.manual_seed(0)
    for _ in range(3):
        for tensor in trained.values():
            tensor.grad = torch.randn_like(tensor) * 0.01
        session.step({key: tensor.grad for key, tensor in trained.items()})
        optimizer.step()

    remote = session.parameters()
    assert remote.keys() == model.keys()
    assert remote["bn1.num_batches_tracked"].dtype == np.int64
    for key in model.keys() - trained.keys():
        np.testing.assert_array_equal(remote[key], start[key].numpy(), strict=True)
    for key, tensor in trained.items():
        # Each step moves an element by about 1e-3. What is left is float32's rounding.
        np.testing.assert_allclose(remote[key], tensor, rtol=1e-6, atol=1e-8, err_msg=key)
    session.delete()


def test_the_study_limits_its_bad_site_and_rewinds():
    command = [sys.executable, "examples/study.py", "--rounds", "1", "--steps", "1"]
    printed = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    versions = re.findall(r"version \d: held-out loss (\S+), cut (.*)", printed)
    assert [cut for _, cut in versions] == ["[]", "['zipfile']", "['zipfile']", "[]", "[]"]
    assert 3 < float(versions[3][0]) < 6  # distilgpt2's own loss, again
    assert printed.endswith("owner: token_revoked zipfile\nowner: settings_changed \nowner: rewound \n")
