import assert from "node:assert/strict";
import { test } from "node:test";
import * as fc from "fast-check";
import { Client, floats, type Round, type RoundsOptions, type Session } from "gradwire";
import { client, gateway, make, values } from "./support.ts";

async function next(loop: AsyncGenerator<Round, void>): Promise<Round> {
  const { value } = await loop.next();
  assert(value, "the loop has ended");
  return value;
}

/** Adds `change` to w, in place. */
function train(round: Round, change: number): Round["parameters"] {
  const w = floats(round.parameters, "w");
  w.set(w.map((value) => value + change));
  return round.parameters;
}

/** A handle whose warnings are kept. */
function watched({ name }: Session, url = client.url): { site: Session; warnings: string[] } {
  const warnings: string[] = [];
  return { site: new Client(url, { warn: (message) => warnings.push(message) }).session(name), warnings };
}

async function assertNoRound(session: Session, options: RoundsOptions): Promise<void> {
  await assert.rejects(session.rounds({ ...options, timeout_s: 0.05 }).next(), { code: "timeout" });
}

test("sites move the model by their weighted mean, round after round", async () => {
  const site = fc.record({ change: fc.integer({ min: -9, max: 9 }), weight: fc.integer({ min: 1, max: 9 }) });
  const property = fc.property(fc.array(site, { minLength: 1, maxLength: 4 }), async (sites) => {
    const session = await make({ federation: { quorum: sites.length }, parameters: { w: 0 } });
    const loops = sites.map(async ({ change, weight }, index) => {
      const versions = [];
      for await (const round of session.rounds({ client: `site ${index}`, until_version: 3 })) {
        versions.push(round.version);
        assert(await round.submit(train(round, change), { weight }));
      }
      assert.deepEqual(versions, [0, 1, 2]);
    });
    await Promise.all(loops);
    const moved = sites.reduce((sum, { change, weight }) => sum + change * weight, 0);
    const total = sites.reduce((sum, { weight }) => sum + weight, 0);
    assert(Math.abs(Number(values(await session.parameters())) - (3 * moved) / total) < 1e-12);
  });
  await fc.assert(property, { numRuns: 5 });
});

test("a round in steady state takes two requests, and a token gives the name", async (t) => {
  const session = await make({ federation: { quorum: 1 } });
  const { token } = await session.createToken("a");
  const routes: unknown[] = [];
  const url = await gateway(t, ({ incoming, pass }) => {
    routes.push(incoming.url?.split(/[/?]/)[4]);
    return pass();
  });
  for await (const round of new Client(url, { api_key: token })
    .session(session.name)
    .rounds({ until_version: 2 })) {
    assert.equal(round.client, "a");
    await round.submit(round.parameters);
  }
  assert.deepEqual(routes.slice(routes.indexOf("updates")), [
    "updates",
    "parameters",
    "updates",
    "parameters",
  ]);
});

test("each round has its config, and reports reach the history", async () => {
  const session = await make({ federation: { quorum: 1, config: { epochs: 1 } } });
  const loop = session.rounds({ client: "a" });
  const first = await next(loop);
  await first.submit(first.parameters, { metrics: { loss: 2 } });
  await session.configure({ federation: { config: { epochs: 5 } } });
  const second = await next(loop);
  assert.deepEqual([first.config, second.config], [{ epochs: 1 }, { epochs: 5 }]);
  assert(await second.report({ accuracy: 0.5 }, { weight: 10 }));
  const [record] = await session.history({ after: 0 });
  assert.deepEqual([record?.metrics, record?.evaluation], [{ loss: 2 }, { accuracy: 0.5 }]);
});

test("a late site moves on to the next round, also in a replaced session", async () => {
  const session = await make({ federation: { quorum: 1 } });
  const loop = session.rounds({ client: "slow" });
  const first = await next(loop);
  await session.submit({ client: "fast", base_version: 0, deltas: { w: [1, 1] } });
  assert.equal(await first.submit(train(first, 100)), false);
  const second = await next(loop);
  assert.deepEqual([second.version, values(second)], [1, [2, 3]]);
  await client.create(session.name, {
    federation: { quorum: 1 },
    parameters: { w: [7] },
    if_exists: "replace",
  });
  assert.deepEqual([await second.report({ a: 1 }), await second.submit(second.parameters)], [false, false]);
  assert.deepEqual(values(await next(loop)), [7]);
});

test("a site waits while it is in the round, outside the cohort, or has skipped the round", async () => {
  const session = await make({ federation: { quorum: 2, cohort: ["a", "b"] } });
  await assertNoRound(session, { client: "c" });
  const skipping = session.rounds({ client: "b", timeout_s: 0.05 });
  await next(skipping);
  await assert.rejects(skipping.next(), { code: "timeout" });

  const loop = session.rounds({ client: "a" });
  const round = await next(loop);
  await round.submit(round.parameters);
  await assertNoRound(session, { client: "a" });
  const again = next(loop);
  const invited = next(session.rounds({ client: "c" }));
  await session.steerRound({ action: "abandon" });
  assert.equal((await again).version, 0);
  await session.steerRound({ cohort: ["b", "c"] });
  assert.equal((await invited).version, 0);
});

test("only the sites that are drawn get a round", async () => {
  const names = ["a", "b", "c"];
  const session = await make({ federation: { cohort: names, sample: { count: 2 } } });
  const accepted: boolean[] = [];
  const loops = names.map(async (name) => {
    for await (const round of session.rounds({ client: name, until_version: 4 })) {
      accepted.push(await round.submit(train(round, 1)));
    }
  });
  await Promise.all(loops);
  assert.deepEqual(accepted, new Array(8).fill(true));
});

test("the loop ends at a spent budget, and reports nothing under privacy", async () => {
  const privacy = { clip_norm: 1, max_epsilon: 1, noise_multiplier: 6 };
  const session = await make({ federation: { quorum: 1, privacy } });
  const { site, warnings } = watched(session);
  let count = 0;
  for await (const round of site.rounds({ client: "a" })) {
    assert.deepEqual([await round.report({ a: 1 }), await round.submit(round.parameters)], [false, true]);
    count++;
  }
  const status = await session.status();
  assert.deepEqual([status.privacy?.budget_spent, status.version], [true, count]);
  assert(count > 0);
  assert.match(warnings.join(), /privacy budget is spent/);
});

test("a secure session is sent nothing, from the start or from a change", async (t) => {
  const requests: string[] = [];
  const url = await gateway(t, ({ incoming, pass }) => {
    requests.push(`${incoming.method} ${incoming.url?.split("?")[1]}`);
    return pass();
  });
  const refusal = { code: "conflict", message: /uses secure aggregation/ };
  const { site } = watched(await make({ federation: { quorum: 3, secure: {} } }), url);
  await assert.rejects(site.rounds({ client: "a" }).next(), refusal);
  assert.deepEqual(requests, ["GET until_version=0&client=a"]);

  const session = await make({ federation: { quorum: 1 } });
  const loop = session.rounds({ client: "a" });
  const round = await next(loop);
  await round.submit(round.parameters);
  await session.configure({ federation: { quorum: 3, secure: {} } });
  await assert.rejects(loop.next(), refusal);
});

test("in buffered mode a stale site sends its change, and its buffers as values", async () => {
  const federation = { mode: "buffered", quorum: 1, staleness_exponent: 0 } as const;
  const session = await make({ federation, buffers: ["mean"], parameters: { w: [1, 2], mean: 5 } });
  const round = await next(session.rounds({ client: "a" }));
  await session.submit({ client: "b", base_version: 0, deltas: { w: [10, 10] } });
  assert(await round.submit({ ...train(round, 1), mean: 7 }));
  const read = await session.parameters();
  assert.deepEqual([values(read), values(read, "mean")], [[12, 13], [7]]);
});

test("in async mode a site goes on from the model, and in elastic mode from its own parameters", async () => {
  for (const [mode, second] of [
    ["async", [2, 3]],
    ["elastic", [4, 5]],
  ] as const) {
    const session = await make({ federation: { mode, alpha: 0.25 } });
    const loop = session.rounds({ client: "a" });
    const round = await next(loop);
    await round.submit(train(round, 4));
    assert.deepEqual([values(await session.parameters()), values(await next(loop))], [[2, 3], second]);
  }
});

test("an elastic site that skips a turn waits for another version, and keeps its own parameters", async () => {
  const session = await make({ federation: { mode: "elastic", alpha: 0.25 } });
  const other = () => session.submit({ client: "b", parameters: { w: [0, 0] } });
  const loop = session.rounds({ client: "a", timeout_s: 0.05 });
  const round = await next(loop);
  await round.submit(train(round, 4));
  await other();
  await next(loop);
  await other();
  assert.deepEqual(values(await next(loop)), [4, 5]);
  await assert.rejects(loop.next(), { code: "timeout" });
});

test("the rounding of a 16-bit model is not taken for learning", async () => {
  const one = { dtype: "bfloat16", shape: [], data: Uint16Array.of(0x3f80) } as const;
  const session = await make({ federation: { quorum: 1 }, parameters: { w: one } });
  // Each change is too small for bfloat16 to show.
  for await (const round of session.rounds({ client: "a", until_version: 2 })) {
    assert.deepEqual(values(round), [1]);
    await round.submit(train(round, 2 ** -12));
  }
  assert.deepEqual(values(await session.parameters({ dtype: "float32" })), [1 + 2 ** -11]);
});

test("a site may hand back 16-bit floats, and a frozen one is compared by its value", async () => {
  const parameters = { w: Float16Array.of(1, 2), base: Float16Array.of(3) };
  const session = await make({ federation: { quorum: 1 }, parameters, frozen: ["base"] });
  const { site, warnings } = watched(session);
  const round = await next(site.rounds({ client: "a" }));
  const base = { dtype: "bfloat16", shape: [1], data: Uint16Array.of(0x4040) } as const; // The bits of 3.
  assert(await round.submit({ w: Float16Array.of(1.5, 4), base }));
  assert.deepEqual([values(await session.parameters({ dtype: "float32" })), warnings], [[1.5, 4], []]);
});

test("a tied weight that has diverged is refused as not finite", async () => {
  const session = await make({ federation: { quorum: 1 }, tied: { head: "w" } });
  const round = await next(session.rounds({ client: "a" }));
  await assert.rejects(round.submit(train(round, Number.NaN)), { code: "not_finite" });
});

test("a flat array takes its shape, a tied weight goes once, and a frozen one stays", async () => {
  const parameters = { w: [[1, 2]], base: [3] };
  const session = await make({
    federation: { quorum: 1 },
    parameters,
    frozen: ["base"],
    tied: { head: "w" },
  });
  const { site, warnings } = watched(session);
  const round = await next(site.rounds({ client: "a" }));
  assert.equal(round.parameters.head, round.parameters.w);
  await assert.rejects(round.submit({ w: [[5, 6]], head: [[0, 0]] }), /tied weight/);
  await assert.rejects(round.submit({ w: [5, 6] }), /has shape \[2\], not \[1,2\]/);
  await assert.rejects(round.submit({ v: 1 }), /no tensor "v"/);
  await assert.rejects(round.submit({ w: [[Number.NaN, 0]] }), { code: "not_finite" });
  floats(round.parameters, "base").fill(9);
  assert(await round.submit({ ...round.parameters, w: Float32Array.of(5, 6), head: [[5, 6]] }));
  const read = await session.parameters();
  assert.deepEqual([values(read), values(read, "base")], [[5, 6], [3]]);
  assert.match(warnings.join(), /change to "base", which the session has frozen/);
});

test("a site waits out an outage that would end another call", async (t) => {
  const session = await make({ federation: { quorum: 1 } });
  const url = await gateway(t, ({ index, response, pass }) => (index % 2 ? pass() : response.destroy()));
  for await (const round of new Client(url, { retry_s: 0 })
    .session(session.name)
    .rounds({ client: "a", until_version: 1 })) {
    await round.submit(train(round, 1));
  }
  assert.deepEqual(values(await session.parameters()), [2, 3]);
});

test("a signal ends the wait, and a wrong call is refused", async () => {
  const session = await make({ federation: { quorum: 2, cohort: ["a", "b"] } });
  const signal = AbortSignal.timeout(50);
  await assert.rejects(session.rounds({ client: "c", signal }).next(), { name: "TimeoutError" });
  await assert.rejects(session.rounds().next(), /needs the option `client`/);
  await assert.rejects(session.rounds("a" as RoundsOptions).next(), /takes options/);
  await assert.rejects(session.rounds(null as never).next(), /takes options/);
  await assert.rejects(session.rounds({ secure: true } as RoundsOptions).next(), /no option "secure"/);
  await assert.rejects((await make()).rounds({ client: "a" }).next(), /is not federated/);
});
