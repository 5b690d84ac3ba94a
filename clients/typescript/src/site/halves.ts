/** 16-bit floats as float32, since they have too few digits to train in. */

import type { Tensor } from "../tensors.js";

export function isHalf(dtype: string): boolean {
  return dtype === "float16" || dtype === "bfloat16";
}

/** Any other tensor is returned as it is. */
export function widened(tensor: Tensor): Tensor {
  const { shape } = tensor;
  if (tensor.dtype === "float16") {
    return { dtype: "float32", shape, data: new Float32Array(tensor.data) };
  }
  if (tensor.dtype === "bfloat16") {
    const upperHalves = Uint32Array.from(tensor.data, (bits) => bits << 16);
    return { dtype: "float32", shape, data: new Float32Array(upperHalves.buffer) };
  }
  return tensor;
}
