"""Real architectures, dtypes, wrappers and published folders, through every path that a model takes."""

import copy

import peft
import pytest
import safetensors
import safetensors.torch
import torch
import transformers
from torch.ao import quantization

import gradwire
from gradwire.cli import main
from gradwire.torch import buffers_of, load, remote, tensors_of

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.arange(16).reshape(2, 8) % 13 + 3
PIXELS = torch.linspace(-1, 1, 2 * 3 * 32 * 32).reshape(2, 3, 32, 32).sin()
SMALL = {
    "vocab_size": 20,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def language(kind, auto="AutoModelForCausalLM", **sizes):
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(kind, **sizes))
    return model, lambda model: model(input_ids=TOKENS, labels=TOKENS).loss


def vision(kind, **sizes):
    model = transformers.AutoModelForImageClassification.from_config(
        transformers.AutoConfig.for_model(kind, **sizes)
    )
    return model, lambda model: model(pixel_values=PIXELS, labels=torch.tensor([0, 1])).loss


def lora():
    model, loss = language("llama", **SMALL)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, use_dora=True, modules_to_save=["lm_head"])), loss


def quantization_aware():
    nn = torch.nn
    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    return quantization.prepare_qat(model), lambda model: model(PIXELS).square().mean()


ARCHITECTURES = {
    "gpt2": lambda: language("gpt2", vocab_size=20, n_embd=16, n_layer=1, n_head=2, n_positions=8),
    "llama": lambda: language("llama", **SMALL, tie_word_embeddings=True),
    "mixtral": lambda: language("mixtral", **SMALL, num_key_value_heads=1, num_local_experts=3),
    "mamba": lambda: language("mamba", vocab_size=20, hidden_size=8, num_hidden_layers=1, state_size=2),
    "bert": lambda: language("bert", "AutoModelForMaskedLM", **SMALL),
    "t5": lambda: language(
        "t5",
        "AutoModelForSeq2SeqLM",
        vocab_size=20,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "resnet": lambda: vision("resnet", embedding_size=8, hidden_sizes=[8], depths=[1]),
    "swin": lambda: vision("swin", image_size=32, embed_dim=8, depths=[1], num_heads=[2], window_size=4),
    "lora": lora,
    "quantization-aware": quantization_aware,
}


def assert_same(model, other, atol=0):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=atol)


def trained(model, loss, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return model


def check_every_path(client, name, make):
    def fresh():
        torch.manual_seed(0)
        model, loss = make()
        return model.train(), loss, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)

    local = trained(*fresh(), range(3))
    for steps in ([0, 1], [2]):
        model, loss, optimizer = fresh()
        optimizer = remote(optimizer, name, model=model, client=client, if_exists="resume")
        trained(model, loss, optimizer, steps)
    assert_same(model, local, 1e-5)

    other = fresh()[0]
    load(other, client.restore(f"{name}-restored", optimizer.session.checkpoint()).parameters())
    assert_same(other, model)

    federated = client.create(
        f"{name}-rounds", parameters=local.state_dict(), buffers=buffers_of(local), federation={"quorum": 2}
    )
    for who, site in enumerate((local, trained(model, loss, optimizer, [3]))):
        assert next(federated.rounds(who)).submit(site.state_dict())
    load(other, federated.parameters())
    for mean, one, two in zip(other.parameters(), local.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(mean, (one + two) / 2)


@pytest.mark.parametrize("make", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_an_architecture_steps_resumes_is_restored_and_federates(client, name, make):
    check_every_path(client, name, make)


def test_every_dtype_that_safetensors_and_torch_share_comes_back_bit_for_bit(client, http, name, tmp_path):
    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8"
    names += (
        " complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    )
    bits = torch.arange(1, 49, dtype=torch.uint8).reshape(3, 16)
    tensors = {each: bits.clone().view(getattr(torch, each)) for each in names.split()} | {"bool": bits > 9}
    safetensors.torch.save_file(tensors, tmp_path / "in.safetensors")
    session = client.create(name, parameters=tmp_path / "in.safetensors", federation={"quorum": 1})
    assert {key: each["dtype"] for key, each in session.status()["tensors"].items()} == {
        key: key for key in tensors
    }
    session.submit(
        parameters={k: t for k, t in tensors.items() if k != "complex64"}, client="a", base_version=0
    )
    session.fork(f"{name}-fork").save_model(tmp_path / "out")
    with safetensors.safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        assert file.metadata()["format"] == "pt"
        for key, wanted in tensors.items():
            got = file.get_tensor(key)
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
    as_json = http.get(f"/v1/sessions/{name}/parameters").json()["parameters"]
    assert torch.equal(torch.tensor(as_json["float8_e5m2"]), tensors["float8_e5m2"].float())


def test_wrapped_or_not_it_is_the_same_model(client, name):
    nn = torch.nn
    plain = nn.ModuleDict({"module": nn.Linear(2, 2), "inner": nn.Sequential(nn.BatchNorm1d(2))})
    wrapped = copy.deepcopy(plain)
    wrapped["inner"] = nn.DataParallel(torch.compile(wrapped["inner"]))
    wrapped = torch.compile(nn.DataParallel(wrapped))
    assert list(tensors_of(wrapped)) == list(plain.state_dict())

    session = client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters=wrapped.state_dict())
    session.step({key: torch.ones_like(p) for key, p in plain.named_parameters()})
    load(wrapped, session.parameters())
    torch.testing.assert_close(list(wrapped.parameters()), [p - 1 for p in plain.parameters()])

    remote(torch.optim.SGD(wrapped.named_parameters()), f"{name}-drop-in", client=client)
    remote(torch.optim.SGD(plain.named_parameters()), f"{name}-drop-in", client=client, if_exists="resume")
    torch.testing.assert_close(list(wrapped.parameters()), list(plain.parameters()))


def test_a_tied_weight_is_one_tensor_under_both_names(client, name):
    model, _ = ARCHITECTURES["gpt2"]()
    session = client.create(name, optimizer={"name": "sgd", "lr": 1}, parameters=model.state_dict())
    before = model.lm_head.weight.detach().clone()
    session.step({"lm_head.weight": torch.ones_like(before)})
    model.load_state_dict({key: torch.tensor(array) for key, array in session.parameters().items()})
    torch.testing.assert_close(model.lm_head.weight, before - 1)
    with pytest.raises(gradwire.Invalid, match="values differ"):
        session.set_parameters(
            {"lm_head.weight": before.numpy(), "transformer.wte.weight": before.numpy() + 1}
        )

    once = client.create(f"{name}-once", parameters=tensors_of(model), federation={"quorum": 1})
    assert once.submit(parameters=model.state_dict(), client="a", base_version=0).version == 1
    zeros = torch.zeros(1)
    assert (
        len(
            client.create(f"{name}-two", optimizer="sgd", parameters={"a": zeros, "b": zeros}).status()[
                "tensors"
            ]
        )
        == 2
    )


def test_a_published_folder_goes_in_and_comes_out(server, name, tmp_path):
    def gradwire_command(*words):
        with pytest.raises(SystemExit) as end:
            main([*map(str, words), "--url", server.url])
        return end.value.code or 0

    model, _ = ARCHITECTURES["llama"]()
    model.bfloat16().save_pretrained(tmp_path / "in", max_shard_size="2KB")
    (tmp_path / "settings.yaml").write_text("optimizer:\n  name: adamw\n  learning_rate: 1e-3\n")
    assert gradwire_command("create", name, "-s", tmp_path / "settings.yaml", "-m", tmp_path / "in") == 0
    assert gradwire_command("download", name, tmp_path / "out") == 0
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)

    next((tmp_path / "in").glob("model-00002*")).unlink()
    assert gradwire_command("create", f"{name}-cut", "optimizer=sgd", "-m", tmp_path / "in") == 1


def test_an_option_of_a_newer_torch_is_refused_by_name_unless_it_is_off(client, name, monkeypatch):
    monkeypatch.setattr(gradwire.torch._rules, "_OPTIONS", gradwire.torch._rules._OPTIONS - {"amsgrad"})
    weight = torch.nn.Parameter(torch.zeros(1))
    with pytest.raises(gradwire.Invalid, match="amsgrad"):
        remote(torch.optim.Adam([weight], amsgrad=True), name, client=client)
    assert remote(torch.optim.Adam([weight]), name, client=client).steps == 0
