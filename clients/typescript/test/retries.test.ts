import assert from "node:assert/strict";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { Client } from "gradwire";
import { client, gateway, make, type Passing, values } from "./support.ts";

/** Each lets a write reach the server, and keeps the answer from the client. */
const FAULTS: Record<string, (passing: Passing) => Promise<unknown>> = {
  async "a lost reply"({ forward, response }) {
    await forward();
    response.destroy();
  },
  async "half a reply"({ forward, response }) {
    const { answer, body } = await forward();
    response
      .writeHead(200, answer.headers)
      .write(body.subarray(0, body.length / 2), () => response.destroy());
  },
  async "a gateway's 504"({ forward, response }) {
    await forward();
    response.writeHead(504).end("<h1>Gateway Timeout</h1>");
  },
  silence: ({ forward }) => forward(),
};

// Node sends the larger with its own HTTP client, and the smaller with `fetch`.
for (const size of [100, 20_000]) {
  const zeros = { parameters: { w: new Float32Array(size) } };
  const ones = { w: new Float32Array(size).fill(1) };
  const afterOneStep = new Array(size).fill(-1);

  for (const [name, fault] of Object.entries(FAULTS)) {
    test(`after ${name}, a step of ${size} applies once`, async (t) => {
      const session = await make(zeros);
      let faulted: Promise<unknown> | undefined;
      const url = await gateway(t, async (passing) => {
        const isFirst = faulted === undefined;
        faulted ??= fault(passing);
        await faulted;
        return isFirst || passing.pass();
      });
      const behind = new Client(url, { timeout_s: name === "silence" ? 0.3 : 60 });
      const stepped = await behind.session(session.name).step(ones);
      assert.deepEqual([stepped.replayed, stepped.version, values(stepped)], [true, 1, afterOneStep]);
    });
  }

  test(`a reply of ${size} that a gateway has compressed is read whole`, async (t) => {
    const { name } = await make(zeros);
    const url = await gateway(t, async ({ forward, response }) => {
      const { answer, body } = await forward();
      const small = gzipSync(body);
      response.writeHead(200, {
        ...answer.headers,
        "content-encoding": "gzip",
        "content-length": small.length,
      });
      response.end(small);
    });
    assert.deepEqual(values(await new Client(url).session(name).step(ones)), afterOneStep);
  });

  test(`a step of ${size} does not follow a redirect`, async (t) => {
    const { name } = await make(zeros);
    const url = await gateway(t, ({ incoming, response }) => {
      response.writeHead(307, { Location: client.url + incoming.url }).end();
    });
    await assert.rejects(new Client(url, { retry_s: 0 }).session(name).step(ones), /redirect|answered 307/);
  });

  test(`a signal ends a step of ${size}, and its wait for a retry`, async (t) => {
    const reason = new Error("enough");
    for (const answers of [false, true]) {
      const controller = new AbortController();
      const url = await gateway(t, ({ response }) => {
        if (answers) {
          response.writeHead(503, { "Retry-After": "3600" }).end();
        }
        setTimeout(() => controller.abort(reason), 50);
      });
      const patient = new Client(url, { retry_s: Infinity, timeout_s: Infinity });
      await assert.rejects(patient.session("a").step(ones, { signal: controller.signal }), reason);
    }
  });
}

test("the caller's fetch carries every request, however large", async () => {
  const methods: unknown[] = [];
  const own = new Client(client.url, {
    fetch(url, init) {
      methods.push(init?.method);
      return fetch(url, init);
    },
  });
  const session = own.session((await make({ parameters: { w: new Float32Array(100_000) } })).name);
  await session.step((await session.parameters()).parameters);
  assert.deepEqual(methods, ["GET", "POST"]);
});

test("writes in a row share one key, with a rising sequence", async (t) => {
  const sent: unknown[][] = [];
  const url = await gateway(t, ({ incoming: { headers }, pass }) => {
    sent.push([headers["idempotency-key"], headers["idempotency-sequence"]]);
    return pass();
  });
  const session = new Client(url).session((await make()).name);
  await session.step({ w: [1, 1] });
  await session.step({ w: [1, 1] });
  const key = sent[0]?.[0];
  assert.deepEqual(sent, [
    [key, "1"],
    [key, "2"],
  ]);
});

test("a repeated delete spares a newer session of the same name", async (t) => {
  const { name } = await make();
  const url = await gateway(t, async ({ index, forward, pass, response }) => {
    if (index !== 1) {
      return pass();
    }
    await forward();
    await client.create(name, { optimizer: "adam" });
    response.destroy();
  });
  await new Client(url).session(name).delete();
  assert.equal((await client.session(name).status()).optimizer, "adam");
});

test("a gateway's own answers are not taken for the API's", async (t) => {
  const cases = [
    [404, {}, { code: "internal", message: /answered 404, and not as gradwire would: "nope"/ }],
    [401, { "Content-Type": "application/problem+json" }, { code: "unauthorized" }],
    [200, {}, { code: "internal", message: /the answer is not gradwire's/ }],
    // A wait that would outlast `retry_s` is not begun.
    [429, { "Retry-After": "3600" }, { code: "unavailable", message: /answered 429/ }],
  ] as const;
  for (const [status, headers, expected] of cases) {
    let requests = 0;
    const url = await gateway(t, ({ response }) => {
      requests++;
      response.writeHead(status, headers).end("nope");
    });
    await assert.rejects(new Client(url).session("a").status(), expected);
    assert.equal(requests, 1);
  }
});

test("with no answer, a call gives up and names the address", async (t) => {
  const url = await gateway(t, ({ response }) => response.destroy());
  const message = new RegExp(`no answer from ${url} .*gradwire serve`);
  await assert.rejects(new Client(url, { retry_s: 0.1 }).sessions(), { code: "unavailable", message });
});
