import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import * as fc from "fast-check";
import { Client, type ClientOptions, decode, type GradwireError } from "gradwire";
import { client, make, values } from "./support.ts";

test("steps of momentum follow the formula", async () => {
  const gradients = fc.array(fc.integer({ min: -100, max: 100 }), { minLength: 1, maxLength: 5 });
  const property = fc.property(gradients, async (all) => {
    const session = await make({ optimizer: { name: "sgd", lr: 0.25, momentum: 0.5 }, parameters: { w: 0 } });
    let velocity = 0;
    let w = 0;
    for (const [index, gradient] of all.entries()) {
      velocity = 0.5 * velocity + gradient;
      w -= 0.25 * velocity;
      const stepped = await session.step({ w: gradient });
      assert.deepEqual([values(stepped), stepped.version], [[w], index + 1]);
    }
  });
  await fc.assert(property, { numRuns: 10 });
});

test("a large body arrives whole, as it was at the call", async () => {
  const gradient = Float32Array.from({ length: 700_001 }, (_, index) => index);
  const expected = gradient.map((value) => 0 - value);
  const session = await make({ parameters: { w: new Float32Array(gradient.length) } });
  const stepping = session.step({ w: gradient });
  gradient.fill(Number.NaN);
  assert.deepEqual((await stepping).parameters.w?.data, expected);
});

test("writes that run at once each apply once", async () => {
  const session = await make();
  for (let wave = 0; wave < 2; wave++) {
    await Promise.all(Array.from({ length: 10 }, () => session.step({ w: [1, 1] })));
  }
  assert.deepEqual(values(await session.parameters()), [-19, -18]);
});

test("rows are stepped and read alone", async () => {
  const session = await make({ parameters: { w: { shape: [3, 2], data: [0, 1, 2, 3, 4, 5] } } });
  const stepped = await session.step({ w: { shape: [2, 2], data: [1, 1, 2, 2] } }, { rows: { w: [2, 0] } });
  assert.deepEqual([stepped.rows, values(stepped)], [{ w: [0, 2] }, [-2, -1, 3, 4]]);
  assert.deepEqual(values(await session.read({ rows: { w: Int32Array.of(1) } })), [2, 3]);
});

test("a step takes its options, and its metrics reach the history", async () => {
  const session = await make();
  const metrics = { loss: Number.NaN, n: 3, odd: new Map() };
  const stepped = await session.step({ w: [1, 1] }, { minimal: true, optimizer: { lr: 2 }, metrics });
  assert.deepEqual([stepped.parameters, stepped.ignored_metrics], [{}, ["odd"]]);
  assert.deepEqual(
    (await session.parameters({ dtype: "float32" })).parameters.w?.data,
    Float32Array.of(-1, 0),
  );
  await session.report({ score: 5 });
  await session.step({ w: [1, 1] });
  const history = await session.history({ after: 0, limit: 1 });
  assert.deepEqual(
    history.map((record) => record.metrics),
    [{ loss: null, n: 3, score: 5 }],
  );
});

test("the caller's key makes a repeat harmless", async () => {
  const session = await make();
  await session.step({ w: [1, 1] }, { key: "batch-1" });
  const again = await new Client().session(session.name).step({ w: [1, 1] }, { key: "batch-1" });
  assert.deepEqual([again.replayed, values(again)], [true, [0, 1]]);
  await assert.rejects(session.step({ w: [2, 2] }, { key: "batch-1" }), { code: "key_reused" });
});

test("a read waits for a version, or says that none came", async () => {
  const session = await make({ keep: { last: 2 } });
  await assert.rejects(session.parameters({ after: 0, timeout_s: 0.01 }), { code: "timeout" });
  const waiting = session.parameters({ after: 0 });
  await session.setParameters({ w: [7, 8] });
  assert.deepEqual(values(await waiting), [7, 8]);
  assert.deepEqual(values(await session.parameters({ version: 0 })), [1, 2]);
});

test("a tied weight comes back under both names", async () => {
  const session = await make({ tied: { head: "w" } });
  assert.deepEqual(values(await session.parameters(), "head"), [1, 2]);
});

test("a session is changed, forked, saved, restored, listed and deleted", async () => {
  const session = await make({ buffers: ["mean"], parameters: { w: [1, 2], mean: 0 } });
  await session.configure({ optimizer: { lr: 2 } });
  const fork = await session.fork(`${session.name}/fork`, { optimizer: { lr: 3 } });
  const checkpoint = await session.checkpoint();
  assert.deepEqual(decode(checkpoint).tensors.w?.data, Float64Array.of(1, 2));
  const copy = await client.restore(`${session.name}/copy`, checkpoint);
  assert.deepEqual(values(await fork.step({ w: [1, 1] })), [-2, -1]);
  assert.deepEqual(values(await copy.step({ w: [1, 1] })), [-1, 0]);

  await assert.rejects(client.create(copy.name, { optimizer: "adam" }), { code: "already_exists" });
  await client.create(copy.name, { optimizer: "adam", if_exists: "replace" });
  await fork.delete();
  const listed = await client.sessions({ search: session.name });
  assert.deepEqual(
    listed.map((each) => [each.name, each.optimizer]),
    [
      [session.name, "sgd"],
      [copy.name, "adam"],
    ],
  );
});

test("any name leads to its own session", async () => {
  const odd = fc.string({ unit: fc.constantFrom(..."/\\.%2F?#&=+ -é😀'"), maxLength: 6 });
  const property = fc.property(odd, async (middle) => {
    const name = `${randomUUID()}${middle}x`;
    await client.create(name, { optimizer: "sgd" });
    assert.equal((await client.session(name).status()).name, name);
  });
  await fc.assert(property, { numRuns: 25 });
  for (const name of ["", ".", "..", "a/\ud800", 7]) {
    assert.throws(() => client.session(name as string), /cannot be a session's name/);
  }
});

test("a token contributes until it is revoked", async () => {
  const session = await make({ federation: { quorum: 2 } });
  const { token } = await session.createToken("a");
  const site = new Client(client.url, { api_key: token }).session(session.name);
  assert.equal((await site.submit({ deltas: { w: [4, 4] }, base_version: 0 })).received, 1);
  await session.steerRound({ action: "close" });
  assert.deepEqual(values(await site.parameters()), [5, 6]);
  await session.revokeTokens({ client: "a" });
  // The server refuses this before it has read the body.
  await assert.rejects(site.submit({ deltas: { w: new Float64Array(2_000_000) } }), { code: "unauthorized" });
});

test("a refusal has the server's code and details, and changes nothing", async () => {
  const session = await make();
  await session.step({ w: [0, 0] });
  await assert.rejects(session.step({ w: [1, 1] }, { base_version: 0 }), (error: GradwireError) => {
    assert.deepEqual([error.code, error.problem.status, error.problem.version], ["stale", 409, 1]);
    return true;
  });
  await assert.rejects(session.step({ w: [1, Number.NaN] }), { code: "not_finite" });
  await assert.rejects(session.configure({ clip: { norm: Number.NaN } }), /clip.norm is NaN/);
  await assert.rejects(session.step({ w: [1, 1] }, { key: "é" }), /printable ASCII/);
  await assert.rejects(session.step({ "@w": [1, 1] }), /cannot start with "@"/);
  // @ts-expect-error The types know the API's fields.
  await assert.rejects(session.step({ w: [1, 1] }, { baseVersion: 1 }), /base_version/);
  assert.equal((await session.status()).version, 1);
});

test("a wrong address or option is refused at once", () => {
  const cases: [unknown, object, RegExp][] = [
    ["ftp://localhost", {}, /address is text such as/],
    ["http://me:secret@localhost", {}, /^(?!.*secret).*a key goes in the option api_key/],
    [{ url: client.url }, {}, /address is text such as/],
    [client.url, { apiKey: "k" }, /no option "apiKey"; the options are api_key/],
    [client.url, { api_key: "a\nb" }, /printable ASCII/],
    [client.url, { retry_s: Number.NaN }, /retry_s is a number from 0 up/],
  ];
  for (const [url, options, message] of cases) {
    assert.throws(() => new Client(url as string, options as ClientOptions), { code: "invalid", message });
  }
  assert.equal(new Client("localhost:8750/behind/").url, "http://localhost:8750/behind");
});
