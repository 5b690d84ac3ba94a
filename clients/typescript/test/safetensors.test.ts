import assert from "node:assert/strict";
import { test } from "node:test";
import { runInNewContext } from "node:vm";
import * as fc from "fast-check";
import { decode, encode, floats, type TensorsLike } from "gradwire";

const HOLDERS = [
  ["float64", Float64Array],
  ["float32", Float32Array],
  ["float16", Float16Array],
  ["bfloat16", Uint16Array],
  ["int64", BigInt64Array],
  ["int8", Int8Array],
] as const;

const anyTensor = fc
  .tuple(fc.constantFrom(...HOLDERS), fc.array(fc.nat(3), { maxLength: 3 }))
  .chain(([[dtype, holder], shape]) => {
    const length = shape.reduce((a, b) => a * b, holder.BYTES_PER_ELEMENT);
    const bytes = fc.uint8Array({ minLength: length, maxLength: length });
    return bytes.map(({ buffer }) => ({ dtype, shape, data: new holder(buffer as ArrayBuffer) }));
  });
const anyName = fc.oneof(fc.string({ unit: "grapheme" }), fc.constantFrom("__proto__", "constructor", "0"));
const anyTensors = fc.array(fc.tuple(anyName, anyTensor), { maxLength: 4 }).map(Object.fromEntries);

test("tensors come back with the same bits, from any place in a buffer", async () => {
  const property = fc.property(anyTensors, fc.nat(7), fc.string(), (tensors, offset, note) => {
    const shifted = Buffer.concat([Buffer.alloc(offset), encode(tensors, { note })]).subarray(offset);
    assert.deepEqual(decode(shifted), { fields: { note }, tensors });
  });
  await fc.assert(property, { seed: 1 });
});

test("a file that is cut short is never read", async () => {
  const property = fc.property(anyTensors, fc.nat(), (tensors, cut) => {
    const file = encode(tensors);
    assert.throws(() => decode(file.subarray(0, cut % file.length)), { code: "unreadable" });
  });
  await fc.assert(property, { seed: 1 });
});

test("a file is given as its bytes", () => {
  const { buffer } = encode({});
  for (const file of [buffer, new Uint16Array(buffer), new DataView(buffer)]) {
    assert.throws(() => decode(file as never), { code: "invalid", message: /in a Uint8Array; got/ });
  }
});

test("each way to give a tensor has its dtype and shape", () => {
  const { tensors } = decode(
    encode({
      number: 2,
      nested: [[1], [2]],
      flat: { shape: [1, 2], data: [1, 2] },
      part: Float32Array.of(1, 2, 3).subarray(1),
      foreign: runInNewContext("Int32Array.of(7)"),
    }),
  );
  assert.deepEqual(tensors, {
    number: { dtype: "float64", shape: [], data: Float64Array.of(2) },
    nested: { dtype: "float64", shape: [2, 1], data: Float64Array.of(1, 2) },
    flat: { dtype: "float64", shape: [1, 2], data: Float64Array.of(1, 2) },
    part: { dtype: "float32", shape: [2], data: Float32Array.of(2, 3) },
    foreign: { dtype: "int32", shape: [1], data: Int32Array.of(7) },
  });
});

test("a wrong tensor is refused by name", () => {
  const cases: [unknown, RegExp][] = [
    [{ w: [[1, 2], [3]] }, /"w" has lists of unequal lengths/],
    [{ w: [1, [2]] }, /"w" must hold only numbers; got Array/],
    [{ w: ["1"] }, /"w" must hold only numbers; got String/],
    [{ w: new Array(2) }, /"w" has lists with holes/],
    [{ w: undefined }, /"w" must be numbers.*got Undefined/],
    [{ w: new ArrayBuffer(4) }, /"w" must be numbers.*got ArrayBuffer/],
    [{ w: new DataView(new ArrayBuffer(4)) }, /"w" must be an array such as Float32Array; got DataView/],
    [{ w: { shape: [2, 2], data: [1] } }, /"w" has 1 values, which do not fill shape \[2,2\]/],
    [{ w: { data: [1] } }, /"w" needs a shape/],
    [{ w: { shape: [1], data: [1], dtype: "float32" } }, /"w" must be a Float32Array/],
    [{ w: { shape: [1], data: [1], dtype: "F32" } }, /"w" has dtype F32; use one of float64/],
    [{ __metadata__: 1 }, /cannot be a tensor's name/],
    [new Map([["w", 1]]), /an object of name to array.*got Map/],
    [Float32Array.of(1), /an object of name to array.*got Float32Array/],
  ];
  for (const [tensors, message] of cases) {
    assert.throws(() => encode(tensors as TensorsLike), { code: "invalid", message });
  }
});

test("floats gives a tensor's own array, and never bits or a wrong name", () => {
  const { tensors } = decode(
    encode({ w: [1], half: { dtype: "bfloat16", shape: [], data: Uint16Array.of(1) } }),
  );
  assert.equal(floats(tensors, "w"), tensors.w?.data);
  assert.throws(() => floats(tensors, "half"), /is bfloat16; ask for it with/);
  assert.throws(() => floats(tensors, "toString"), /no tensor "toString" among \["w", "half"\]/);
});
