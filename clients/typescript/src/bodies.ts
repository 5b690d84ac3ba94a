/** The API's bodies as objects. A tensor of a field travels under the name `@FIELD/NAME`. */

import { GradwireError, invalid, quoted } from "./errors.js";
import type { Fields } from "./json.js";
import { decode, encode, MEDIA_TYPE } from "./safetensors.js";
import { asTensor, entriesOf, type Tensor, type Tensors, type TensorsLike } from "./tensors.js";
import type { Received } from "./transport/messages.js";

/** `tensorFields` says which fields hold tensors: `buffers` does in a contribution, but not in settings. */
export function bodyOf(request: object, tensorFields: readonly string[] = []): Uint8Array {
  const fields: Fields = { ...request };
  const tensors: Tensors = {};
  for (const field of tensorFields) {
    for (const [name, given] of entriesOf((fields[field] ?? {}) as TensorsLike)) {
      if (name.startsWith("@")) {
        throw invalid(`a tensor's name cannot start with "@", as ${quoted(name)} does`);
      }
      tensors[`@${field}/${name}`] = asTensor(name, given);
    }
    delete fields[field];
  }
  return encode(tensors, fields);
}

export function textOf(received: Received): string {
  return new TextDecoder().decode(received.body);
}

export function jsonOf<Reply>(received: Received): Reply {
  const text = textOf(received);
  try {
    return JSON.parse(text);
  } catch {
    throw new GradwireError("internal", `the answer is not gradwire's: ${quoted(text)}`);
  }
}

/** A reply's fields, with its `parameters` and `rows` among them. */
export function withTensors<Reply>(received: Received): Reply {
  if (received.mediaType !== MEDIA_TYPE) {
    return { ...jsonOf<Reply>(received), parameters: {}, rows: {} }; // A reply with no tensors is JSON.
  }
  const { fields, tensors } = decode(received.body);
  const parameters = new Map<string, Tensor>();
  const rows = new Map<string, number[]>();
  for (const [key, tensor] of Object.entries(tensors)) {
    if (key.startsWith("@rows/")) {
      rows.set(key.slice("@rows/".length), Array.from<number | bigint, number>(tensor.data, Number));
    } else {
      parameters.set(key.replace(/^@parameters\//, ""), tensor);
    }
  }
  for (const [second, first] of Object.entries((fields.tied ?? {}) as Record<string, string>)) {
    const tensor = parameters.get(first);
    if (tensor && !parameters.has(second)) {
      parameters.set(second, tensor);
    }
  }
  return { ...fields, parameters: Object.fromEntries(parameters), rows: Object.fromEntries(rows) } as Reply;
}
