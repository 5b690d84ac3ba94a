"""A whole study: five sites tune distilgpt2 with LoRA, each on the documentation of one Python module.

It starts a server with TLS and a key of its own. One site is bad. Limits contain it; then the owner revokes
its token, and rewinds. It needs transformers, peft and the openssl program.
"""

import argparse
import copy
import importlib
import os
import pydoc
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
import transformers

import gradwire
import gradwire.torch

SITES = ["argparse", "decimal", "logging", "pathlib", "zipfile"]
BAD = "zipfile"
TOKENS = 48  # in a sample of text


@contextmanager
def tls_server(key):
    """Yields its address and its certificate."""
    with tempfile.TemporaryDirectory() as folder:
        cert, private = Path(folder, "cert.pem"), Path(folder, "key.pem")
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=study -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run([*request.split(), "-out", cert, "-keyout", private], check=True, capture_output=True)
        flags = ["--port", "0", "--data-dir", folder, "--tls-cert", cert, "--tls-key", private]
        command = [sys.executable, "-m", "gradwire", "serve", *flags, "--log-level", "warning"]
        environment = os.environ | {"GRADWIRE_API_KEY": key}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                yield server.stdout.readline().split()[-1], cert
            finally:
                server.terminate()


def adapter_of(model):
    """Only LoRA's weights travel, since every site has the base already."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def take_part(session, model, samples, until_version):
    """What a site runs. Its token gives its name."""
    held_out, training = samples[:2], samples[2:]
    for round in session.rounds(until_version=until_version):
        gradwire.torch.load(model, round.parameters, strict=False)
        with torch.no_grad():
            round.report({"loss": model(held_out, labels=held_out).loss})
        if round.client == BAD:
            noise = {name: 100 * torch.randn_like(weight) for name, weight in adapter_of(model).items()}
            round.submit(noise, weight=1e12)
            continue
        optimizer = torch.optim.AdamW(adapter_of(model).values(), round.config["lr"])
        for _ in range(round.config["steps"]):
            batch = training[torch.randint(len(training), (2,))]
            optimizer.zero_grad()
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
        round.submit(adapter_of(model), metrics={"loss": loss})


def main(rounds, steps):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    start = peft.get_peft_model(
        base, peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    ).eval()
    # The sites are threads here, so they can share the frozen base.
    frozen = {id(weight): weight for weight in start.parameters() if not weight.requires_grad}
    models = {site: copy.deepcopy(start, dict(frozen)) for site in SITES}
    samples = {}
    for site in SITES:
        text = " ".join(pydoc.render_doc(importlib.import_module(site), renderer=pydoc.plaintext).split())
        ids = tokenizer(text, truncation=True, max_length=20 * TOKENS, return_tensors="pt").input_ids
        samples[site] = ids.reshape(20, TOKENS)

    key = secrets.token_hex()
    with tls_server(key) as (url, cert), gradwire.Client(url, api_key=key, ca_file=cert) as owner:
        federation = {"quorum": 5, "max_update_norm": 3, "config": {"lr": 3e-3, "steps": steps}}
        study = owner.create("study", parameters=adapter_of(start), federation=federation, keep={"last": 20})
        tokens = {site: study.create_token(site, weight=len(samples[site]))["token"] for site in SITES}

        def run(sites, until_version):
            def site(name):
                with gradwire.Client(url, api_key=tokens[name], ca_file=cert) as client:
                    take_part(client.session("study"), models[name], samples[name], until_version)

            with ThreadPoolExecutor(len(sites)) as pool:
                list(pool.map(site, sites))

        run(SITES, until_version=2)
        (offender,) = study.history()[-1]["cut"]
        study.revoke_tokens(client=offender)
        study.configure(federation={"quorum": 4})
        version = study.rewind(0)
        run([site for site in SITES if site != offender], until_version=version + rounds)

        for record in study.history():
            loss = f"{record['evaluation']['loss']:.3f}" if "evaluation" in record else "-"
            print(f"version {record['version']}: held-out loss {loss}, cut {record.get('cut', [])}")
        for event in study.events():
            print(f"{event['by']}: {event['type']} {event.get('client', '')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="after the rewind")
    parser.add_argument("--steps", type=int, default=3, help="at each site in a round")
    main(**vars(parser.parse_args()))
