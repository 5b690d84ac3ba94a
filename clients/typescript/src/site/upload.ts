/** From a round's parameters to what a site trains, and from that to the tensors that it sends. */

import type { Contribution } from "../api.js";
import { invalid, quoted } from "../errors.js";
import {
  asTensor,
  entriesOf,
  type Tensor,
  type TensorLike,
  type Tensors,
  type TensorsLike,
} from "../tensors.js";
import { isHalf, widened } from "./halves.js";
import type { SiteStatus } from "./status.js";

export class Upload {
  /** The tensors for the caller. A tied weight is one tensor under both names. */
  readonly start: Tensors;
  readonly #known: Map<string, SiteStatus["tensors"][string]>;
  readonly #tied: Map<string, string>;
  readonly #warn: (message: string) => void;
  readonly #asDeltas: boolean;
  /** Copies of those that will be compared, because the caller may train `start` in place. */
  readonly #before = new Map<string, Tensor>();

  constructor(status: SiteStatus, parameters: Tensors, warn: (message: string) => void) {
    this.#known = new Map(Object.entries(status.tensors));
    this.#tied = new Map(Object.entries(status.settings.tied));
    this.#warn = warn;
    // The server has more digits of a 16-bit tensor than it sends, and would take the rounding for learning.
    const hasHalves = Object.values(parameters).some(({ dtype }) => isHalf(dtype));
    this.#asDeltas = status.mode === "buffered" || (status.mode === "rounds" && hasHalves);

    const start = new Map<string, Tensor>();
    for (const [name, tensor] of Object.entries(parameters)) {
      const known = this.#known.get(name);
      const wide = widened(tensor);
      start.set(name, wide);
      if (known && (known.frozen || (this.#asDeltas && !known.buffer))) {
        this.#before.set(name, { ...wide, shape: [...wide.shape], data: wide.data.slice() } as Tensor);
      }
    }
    for (const [second, first] of this.#tied) {
      const tensor = start.get(first);
      if (tensor) {
        start.set(second, tensor);
      }
    }
    this.start = Object.fromEntries(start);
  }

  of(trained: TensorsLike): Pick<Contribution, "parameters" | "deltas" | "buffers"> {
    const deltas = new Map<string, Tensor>();
    const values = new Map<string, Tensor>();
    const changedFrozen: string[] = [];
    for (const [name, tensor] of this.#byKnownName(trained)) {
      const before = this.#before.get(name);
      if (before === undefined) {
        values.set(name, tensor);
      } else if (!this.#known.get(name)?.frozen) {
        deltas.set(name, difference(name, tensor, before));
      } else if (!areEqual(tensor, before)) {
        changedFrozen.push(name);
      }
    }
    if (changedFrozen[0] !== undefined) {
      this.#warn(
        `gradwire leaves out this site's change to ${quoted(changedFrozen[0])}, which the session has frozen`,
      );
    }
    if (this.#asDeltas) {
      return { deltas: Object.fromEntries(deltas), buffers: Object.fromEntries(values) };
    }
    return { parameters: Object.fromEntries(values) };
  }

  /** Each tensor once, under the session's name for it. */
  #byKnownName(trained: TensorsLike): Map<string, Tensor> {
    const tensors = new Map<string, Tensor>();
    for (const [given, value] of entriesOf(trained)) {
      const name = this.#known.has(given) ? given : (this.#tied.get(given) ?? given);
      const tensor = this.#shaped(name, value);
      const twin = tensors.get(name);
      if (twin && !areEqual(twin, tensor)) {
        throw invalid(`${quoted(name)} is a tied weight, but the values under its names differ`);
      }
      tensors.set(name, tensor);
    }
    return tensors;
  }

  /** A bare typed array takes the session's shape. */
  #shaped(name: string, value: TensorLike): Tensor {
    const shape = this.#known.get(name)?.shape;
    if (shape === undefined) {
      throw invalid(`the session has no tensor ${quoted(name)}`);
    }
    const tensor = asTensor(name, ArrayBuffer.isView(value) ? { shape, data: value } : value);
    if (String(tensor.shape) !== String(shape)) {
      throw invalid(`tensor ${quoted(name)} has shape [${tensor.shape}], not [${shape}]`);
    }
    return tensor;
  }
}

/** NaN equals NaN here, so that the server refuses a diverged tensor for what it is. */
function areEqual(one: Tensor, other: Tensor): boolean {
  const others = widened(other).data;
  return widened(one).data.every((value, index) => {
    const first = Number(value);
    const second = Number(others[index]);
    return first === second || Object.is(first, second);
  });
}

function difference(name: string, trained: Tensor, before: Tensor): Tensor {
  const after = widened(trained);
  if (before.dtype !== "float32" && before.dtype !== "float64") {
    throw invalid(`tensor ${quoted(name)} is ${before.dtype}, which this client cannot train`);
  }
  // A float32 copy of a float64 tensor has been rounded, and that is not learning.
  const rounded = after.dtype === "float32" ? Math.fround : Number;
  const data = before.data.map((value, index) => Number(after.data[index]) - rounded(value));
  return { ...before, data } as Tensor;
}
