/** The binary body: a safetensors file whose `__metadata__.gradwire` holds the other fields as JSON. */

import { GradwireError, invalid, quoted } from "./errors.js";
import { type Fields, stringify } from "./json.js";
import { requireBytes } from "./options.js";
import {
  asTensor,
  countOf,
  DTYPE_NAMES,
  DTYPES,
  entriesOf,
  isShape,
  type Tensor,
  type Tensors,
  type TensorsLike,
} from "./tensors.js";

export const MEDIA_TYPE = "application/vnd.safetensors";

const METADATA = "__metadata__";
const LENGTH_BYTES = 8;
const ALIGNMENT = 64;

interface Slot {
  dtype: string;
  shape: number[];
  data_offsets: [number, number];
}

/** A safetensors file with a copy of the tensors. */
export function encode(tensors: TensorsLike, fields: Fields = {}): Uint8Array {
  const placed = entriesOf(tensors).map(([name, given]) => ({ name, ...asTensor(name, given), start: 0 }));
  // The header keeps the caller's order; the data puts wide types first, which aligns every tensor.
  let size = 0;
  for (const tensor of placed.toSorted((a, b) => b.data.BYTES_PER_ELEMENT - a.data.BYTES_PER_ELEMENT)) {
    tensor.start = size;
    size += tensor.data.byteLength;
  }
  const header = new Map<string, Slot | Fields>([[METADATA, { gradwire: stringify(fields) }]]);
  for (const { name, dtype, shape, data, start } of placed) {
    if (name === METADATA) {
      throw invalid(`${quoted(METADATA)} cannot be a tensor's name`);
    }
    header.set(name, { dtype: DTYPES[dtype].code, shape, data_offsets: [start, start + data.byteLength] });
  }
  const text = new TextEncoder().encode(JSON.stringify(Object.fromEntries(header)));
  const dataStart = Math.ceil((LENGTH_BYTES + text.length) / ALIGNMENT) * ALIGNMENT;

  const file = new Uint8Array(dataStart + size);
  new DataView(file.buffer).setBigUint64(0, BigInt(dataStart - LENGTH_BYTES), true);
  file.fill(" ".charCodeAt(0), LENGTH_BYTES, dataStart);
  file.set(text, LENGTH_BYTES);
  for (const { data, start } of placed) {
    file.set(new Uint8Array(data.buffer, data.byteOffset, data.byteLength), dataStart + start);
  }
  return file;
}

/** The fields and tensors of a safetensors file. The tensors are views of it, where their alignment allows. */
export function decode(file: Uint8Array): { fields: Fields; tensors: Tensors } {
  requireBytes("a safetensors file", file);
  if (file[LENGTH_BYTES] !== "{".charCodeAt(0)) {
    throw unreadable("it does not start with an 8-byte length and a JSON header");
  }
  const dataStart = LENGTH_BYTES + Number(new DataView(file.buffer, file.byteOffset).getBigUint64(0, true));
  if (dataStart > file.length) {
    throw unreadable("it ends within its header");
  }
  const { [METADATA]: metadata, ...slots } = parse(
    new TextDecoder().decode(file.subarray(LENGTH_BYTES, dataStart)),
  );
  const data = file.subarray(dataStart);
  const tensors = Object.entries(slots).map(([name, slot]) => [name, tensorIn(data, name, slot as Slot)]);
  const fields = parse((metadata as { gradwire?: string } | undefined)?.gradwire ?? "{}");
  return { fields, tensors: Object.fromEntries(tensors) };
}

function parse(text: string): Fields {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw unreadable(`its header is not JSON (${error})`);
  }
}

function tensorIn(data: Uint8Array, name: string, slot: Slot): Tensor {
  if (!isShape(slot?.shape) || !isShape(slot.data_offsets)) {
    throw unreadable(`tensor ${quoted(name)} lacks a shape or offsets`);
  }
  const dtype = DTYPE_NAMES.find((each) => DTYPES[each].code === slot.dtype);
  if (dtype === undefined) {
    throw unreadable(`tensor ${quoted(name)} has dtype ${slot.dtype}, which this client does not support`);
  }
  const holder = DTYPES[dtype].holder;
  const count = countOf(slot.shape);
  const [start, end] = slot.data_offsets;
  if (end > data.length) {
    throw unreadable(`it ends within tensor ${quoted(name)}`);
  }
  if (end - start !== count * holder.BYTES_PER_ELEMENT) {
    throw unreadable(
      `tensor ${quoted(name)} has ${end - start} bytes, which is not ${dtype} [${slot.shape}]`,
    );
  }
  const view = data.subarray(start, end);
  const aligned = view.byteOffset % holder.BYTES_PER_ELEMENT === 0 ? view : new Uint8Array(view);
  const array = new holder(aligned.buffer as ArrayBuffer, aligned.byteOffset, count);
  return { dtype, shape: slot.shape, data: array } as Tensor;
}

function unreadable(reason: string): GradwireError {
  return new GradwireError("unreadable", `cannot read the safetensors file: ${reason}`);
}
