/** 16-bit floats, which JavaScript cannot train, as float32. */

import type { Tensor } from "../tensors.js";

export function isHalf(dtype: string): boolean {
  return dtype === "float16" || dtype === "bfloat16";
}

/** Any other tensor is returned as it is. */
export function widened(tensor: Tensor): Tensor {
  const { shape } = tensor;
  if (tensor.dtype === "float16") {
    return { dtype: "float32", shape, data: Float32Array.from(tensor.data, fromFloat16) };
  }
  if (tensor.dtype === "bfloat16") {
    const upperHalves = Uint32Array.from(tensor.data, (bits) => bits << 16);
    return { dtype: "float32", shape, data: new Float32Array(upperHalves.buffer) };
  }
  return tensor;
}

/** The bits are a sign, 5 of exponent and 10 of fraction. */
function fromFloat16(bits: number): number {
  const sign = bits >> 15 ? -1 : 1;
  const exponent = (bits >> 10) & 31;
  const fraction = (bits & 1023) / 1024;
  if (exponent === 31) {
    return fraction ? Number.NaN : sign * Infinity;
  }
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}
