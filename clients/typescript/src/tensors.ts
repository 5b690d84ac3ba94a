/** Tensors as typed arrays with a shape, and the forms in which a caller may give them. */

/// <reference lib="esnext.float16" preserve="true" />

import { invalid, kindOf, quoted } from "./errors.js";

/** Each dtype's safetensors code, and the array that holds it. Where JavaScript has none, it holds the bits. */
export const DTYPES = {
  float64: { code: "F64", holder: Float64Array },
  float32: { code: "F32", holder: Float32Array },
  float16: { code: "F16", holder: Float16Array },
  int64: { code: "I64", holder: BigInt64Array },
  int32: { code: "I32", holder: Int32Array },
  int16: { code: "I16", holder: Int16Array },
  int8: { code: "I8", holder: Int8Array },
  uint64: { code: "U64", holder: BigUint64Array },
  uint32: { code: "U32", holder: Uint32Array },
  uint16: { code: "U16", holder: Uint16Array },
  uint8: { code: "U8", holder: Uint8Array },
  bool: { code: "BOOL", holder: Uint8Array },
  bfloat16: { code: "BF16", holder: Uint16Array },
  float8_e4m3fn: { code: "F8_E4M3", holder: Uint8Array },
  float8_e4m3fnuz: { code: "F8_E4M3FNUZ", holder: Uint8Array },
  float8_e5m2: { code: "F8_E5M2", holder: Uint8Array },
  float8_e5m2fnuz: { code: "F8_E5M2FNUZ", holder: Uint8Array },
  float8_e8m0fnu: { code: "F8_E8M0", holder: Uint8Array },
} as const;

export type DType = keyof typeof DTYPES;
export type TypedArray = (typeof DTYPES)[DType]["holder"]["prototype"];

/** `data` is in row-major order. Testing `dtype` tells the compiler which array it is. */
export type Tensor = {
  [D in DType]: { dtype: D; shape: number[]; data: (typeof DTYPES)[D]["holder"]["prototype"] };
}[DType];
export type Tensors = Record<string, Tensor>;

type Nested = number | readonly Nested[];
type Shaped = { shape: readonly number[]; data: TypedArray | readonly number[]; dtype?: DType };

/** A typed array is a vector. Plain numbers and lists are float64. */
export type TensorLike = Nested | TypedArray | Shaped;
export type TensorsLike = Readonly<Record<string, TensorLike>>;

export const DTYPE_NAMES = Object.keys(DTYPES) as DType[];

export function countOf(shape: readonly number[]): number {
  return shape.reduce((count, length) => count * length, 1);
}

export function isShape(shape: unknown): shape is number[] {
  return Array.isArray(shape) && shape.every((length) => Number.isSafeInteger(length) && length >= 0);
}

export function entriesOf(tensors: TensorsLike): [string, TensorLike][] {
  if (kindOf(tensors) !== "Object") {
    throw invalid(`tensors are an object of name to array, as in { w: array }; got ${kindOf(tensors)}`);
  }
  return Object.entries(tensors);
}

/** The tensor shares memory with a typed array that it is given. */
export function asTensor(name: string, given: TensorLike): Tensor {
  const { shape, data, dtype } = asShaped(name, given);
  const array = Array.isArray(data) ? asFloat64(name, data) : (data as TypedArray);
  const held = dtypeOf(name, array, dtype);
  if (!isShape(shape)) {
    throw invalid(`tensor ${quoted(name)} needs a shape of whole numbers from 0 up, not ${String(shape)}`);
  }
  if (array.length !== countOf(shape)) {
    throw invalid(`tensor ${quoted(name)} has ${array.length} values, which do not fill shape [${shape}]`);
  }
  return { dtype: held, shape: [...shape], data: array } as Tensor;
}

function asShaped(name: string, given: TensorLike): Shaped {
  if (ArrayBuffer.isView(given)) {
    return { shape: [given.length], data: given };
  }
  if (typeof given === "number" || Array.isArray(given)) {
    return flattened(name, given);
  }
  if (typeof given === "object" && given !== null && "data" in given) {
    return given;
  }
  throw invalid(
    `tensor ${quoted(name)} must be numbers, a typed array or { shape, data }; got ${kindOf(given)}`,
  );
}

function flattened(name: string, nested: Nested): Shaped {
  const shape: number[] = [];
  let level: unknown[] = [nested];
  while (Array.isArray(level[0])) {
    const length = level[0].length;
    if (!level.every((row) => Array.isArray(row) && row.length === length)) {
      throw invalid(`tensor ${quoted(name)} has lists of unequal lengths`);
    }
    shape.push(length);
    level = level.flat();
    if (level.length !== countOf(shape)) {
      throw invalid(`tensor ${quoted(name)} has lists with holes`);
    }
  }
  return { shape, data: level as number[] };
}

function asFloat64(name: string, values: readonly unknown[]): Float64Array {
  const wrong = values.findIndex((value) => typeof value !== "number");
  if (wrong >= 0) {
    throw invalid(`tensor ${quoted(name)} must hold only numbers; got ${kindOf(values[wrong])}`);
  }
  return new Float64Array(values as number[]);
}

function dtypeOf(name: string, array: TypedArray, stated: DType | undefined): DType {
  const kind = kindOf(array);
  const fitting = DTYPE_NAMES.filter((dtype) => DTYPES[dtype].holder.name === kind);
  const dtype = stated ?? fitting[0];
  if (dtype !== undefined && fitting.includes(dtype)) {
    return dtype;
  }
  if (stated === undefined) {
    throw invalid(`the data of tensor ${quoted(name)} must be an array such as Float32Array; got ${kind}`);
  }
  if (!Object.hasOwn(DTYPES, stated)) {
    throw invalid(`tensor ${quoted(name)} has dtype ${stated}; use one of ${DTYPE_NAMES.join(", ")}`);
  }
  throw invalid(`the data of ${stated} tensor ${quoted(name)} must be a ${DTYPES[stated].holder.name}`);
}

/** The values of a float32 or float64 tensor: its own `data`, with a type that allows arithmetic. */
export function floats(tensors: Tensors, name: string): Float32Array | Float64Array {
  const tensor = Object.hasOwn(tensors, name) ? tensors[name] : undefined;
  if (tensor === undefined) {
    const names = Object.keys(tensors).slice(0, 10).map(quoted);
    throw invalid(`there is no tensor ${quoted(name)} among [${names.join(", ")}]`);
  }
  if (tensor.dtype !== "float32" && tensor.dtype !== "float64") {
    const cure = tensor.dtype.includes("float") ? 'ask for it with { dtype: "float32" }' : "use its data";
    throw invalid(`tensor ${quoted(name)} is ${tensor.dtype}; ${cure}`);
  }
  return tensor.data;
}
