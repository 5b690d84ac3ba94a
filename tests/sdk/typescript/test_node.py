"""The package's own tests, and what needs another language or process to check it."""

import json
from contextlib import suppress

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from tests.service.http.test_nginx import NGINX, Nginx
from tests.support.paths import ROOT
from tests.support.processes import Process, Server, eventually
from tests.support.typescript import SOURCE, run
from tests.test_docs import blocks

DTYPES = [
    *("float64", "float32", "float16", "bfloat16", "bool"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
]


def test_its_own_tests_pass(packed, server):
    # The package is built already, so the script that builds it first is left out.
    report = run("npm", "test", "--ignore-scripts", cwd=packed, GRADWIRE_URL=server.url)
    assert " fail 0" in report and " pass 0" not in report


def test_the_manuals_code_compiles_and_runs(project, server):
    (project / "manual.ts").write_text("\n".join(blocks(ROOT / "docs/typescript.md", "ts")))
    strict = ["--strict", "--noUncheckedIndexedAccess", "--skipDefaultLibCheck", "--noEmit"]
    run(SOURCE / "node_modules/.bin/tsc", *strict, "--module", "nodenext", "manual.ts", cwd=project)
    printed = run("node", "manual.ts", cwd=project, GRADWIRE_URL=server.url)
    assert printed.splitlines() == ["200 1.00 2.00 3.00", "the session is at version 200", "3.00"]


def test_files_agree_with_the_official_library(script, tmp_path):
    tensors = {name: torch.tensor([[1, 2, 4]]).to(getattr(torch, name)) for name in DTYPES}
    tensors |= {"scalar": torch.tensor(0.5), "empty": torch.zeros(0, 3)}
    safetensors.torch.save_file(tensors, tmp_path / "theirs")
    program = script("""
        import fs from "node:fs";
        const { tensors } = decode(fs.readFileSync("theirs"));
        fs.writeFileSync("ours", encode(tensors));
        const describe = ([name, { dtype, data }]) => [name, [dtype, Array.from(data, Number)]];
        const seen = Object.entries(tensors).map(describe);
        console.log(JSON.stringify(Object.fromEntries(seen)));
    """)
    seen = json.loads(run(*program, cwd=tmp_path))
    ours = safetensors.torch.load_file(tmp_path / "ours")
    for name, tensor in tensors.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape)
        assert ours[name].double().tolist() == tensor.double().tolist()
        is_bits = name.startswith(("bfloat16", "float8"))
        held = tensor.view(getattr(torch, f"uint{8 * tensor.itemsize}")) if is_bits else tensor
        assert seen[name] == [str(tensor.dtype).removeprefix("torch."), held.flatten().tolist()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_site_reads_every_16_bit_float_as_torch_does(script, server, client, name, tmp_path, dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    numbers = numbers[~numbers.isnan()]
    client.create(name, parameters={"w": 0, "all": numbers}, buffers=["all"], federation={"quorum": 1})
    program = script("""
        const { value: round } = await new Client().session(process.argv[2]).rounds({ client: "a" }).next();
        (await import("node:fs")).writeFileSync("seen", encode(round.parameters));
    """)
    run(*program, name, cwd=tmp_path, GRADWIRE_URL=server.url)
    seen = safetensors.torch.load_file(tmp_path / "seen")["all"]
    assert torch.equal(seen.view(torch.int32), numbers.float().view(torch.int32))


def test_a_run_outlives_a_killed_server(script, tmp_path):
    """It steps and contributes until it is told to stop, so the kill always falls within the run."""
    program = script("""
        import fs from "node:fs";
        const client = new Client(undefined, { retry_s: 120, warn() {} });
        const optimizer = { name: "adam", lr: 0.01 };
        const parameters = { w: new Float64Array(20_000) };
        const session = await client.create("run", { optimizer, parameters });
        const trial = await client.create("trial", { federation: { quorum: 1 }, parameters: { w: 0 } });
        async function participate() {
          let rounds = 0;
          for await (const round of trial.rounds({ client: "a" })) {
            if (round.version !== rounds++) throw new Error(`round ${rounds} is of version ${round.version}`);
            if (fs.existsSync(process.argv[2])) return;
            const trained = floats(round.parameters, "w").map((w) => w + 1);
            if (!(await round.submit({ w: trained }))) throw new Error("a contribution was refused");
          }
        }
        participate();

        let reply = await session.parameters();
        let steps = 0;
        while (!fs.existsSync(process.argv[2])) {
          steps += 1;
          reply = await session.step({ w: floats(reply.parameters, "w").map((w, i) => w - i - steps) });
          console.log(steps, reply.version);
        }
    """)
    stop = tmp_path / "stop"
    with (
        Server(tmp_path) as server,
        Process([*program, stop], tmp_path / "node.log", {"GRADWIRE_URL": server.url}) as node,
    ):

        def wait_for_steps():
            wanted = node.output().count("\n") + 10
            eventually(lambda: node.output().count("\n") >= wanted or node.process.poll() is not None)
            assert node.process.poll() is None, node.output()

        wait_for_steps()
        redis = server.redis_process()
        server.kill()
        with suppress(psutil.NoSuchProcess):
            redis.kill()
        server.start()
        wait_for_steps()
        stop.touch()
        assert node.process.wait(60) == 0, node.output()
        with server.client() as client:
            final = client.session("run").parameters()
            trial = client.session("trial").parameters()

    assert trial["w"] == trial.version > 0
    steps = range(1, final.version + 1)
    assert node.output().splitlines() == [f"{step} {step}" for step in steps]
    w = torch.zeros(20_000, dtype=torch.float64)
    adam = torch.optim.Adam([w], lr=0.01)
    for step in steps:
        w.grad = w - torch.arange(20_000) - step
        adam.step()
    np.testing.assert_allclose(final["w"], w, rtol=1e-9)


@pytest.mark.skipif(not NGINX, reason="needs nginx")
def test_no_name_reaches_another_session_through_a_proxy_that_decodes_paths(script, server, tmp_path):
    program = script(r"""
        const client = new Client();
        const names = ["ts-b", "a/../ts-b", "ts-b/", "/ts-b", "./ts-b", "ts-b/tokens", "ts-b%2F", "ts-b?x=1"];
        names.push("ts-b#x", "ts-b +;", "a\\..\\ts-b", "ts-bé", "a%2F..%2Fts-b", "%2e%2e", "-");
        for (const name of names) {
          const session = await client.create(name, { optimizer: "sgd" });
          const reached = (await session.status()).name;
          console.log(JSON.stringify([name, reached]));
          if (name !== "ts-b") await session.delete();
        }
    """)
    with Nginx(tmp_path, f"127.0.0.1:{server.port}") as nginx:
        variables = {"GRADWIRE_URL": nginx.url("careless"), "NODE_EXTRA_CA_CERTS": str(nginx.certificate)}
        pairs = [json.loads(line) for line in run(*program, cwd=tmp_path, **variables).splitlines()]
    assert len(pairs) == 15
    assert [name for name, reached in pairs if name != reached] == []
    with server.client() as client:
        assert [each["name"] for each in client.sessions(search="ts-b")] == ["ts-b"]
