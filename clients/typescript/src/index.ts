/** A client of gradwire, optimization as a service, for Node and browsers. */

export type {
  Changes,
  Contributed,
  Contribution,
  HistoryRecord,
  IssuedToken,
  Read,
  SessionSummary,
  Settings,
  Status,
  Stepped,
  Written,
} from "./api.js";
export { Client } from "./client.js";
export { GradwireError } from "./errors.js";
export { decode, encode } from "./safetensors.js";
export type { ClientOptions } from "./server.js";
export type { ParametersOptions, Session, StepOptions } from "./session.js";
export type { RoundsOptions } from "./site/participant.js";
export type { Round } from "./site/round.js";
export {
  type DType,
  floats,
  type Tensor,
  type TensorLike,
  type Tensors,
  type TensorsLike,
} from "./tensors.js";
