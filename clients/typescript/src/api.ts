/** The API's types, from the OpenAPI file, with typed arrays in the place of its JSON tensors. */

import type { components, operations } from "./openapi.js";
import type { Tensors, TensorsLike } from "./tensors.js";

type Schemas = components["schemas"];
type Json<Body> = { content: { "application/json": Body } };
type Name = keyof operations;

export type Query<N extends Name> = NonNullable<operations[N]["parameters"]["query"]>;
export type Reply<N extends Name> = operations[N]["responses"] extends { 200: Json<infer Body> }
  ? Body
  : never;

type Body<N extends Name> = operations[N] extends { requestBody: Json<infer Fields> } ? Fields : never;
type Sent<Fields, TensorField extends keyof Fields> = Omit<Fields, TensorField> & {
  [Field in TensorField]?: TensorsLike;
};
type WithTensors<Fields> = Omit<Fields, "parameters" | "rows"> & {
  /** The arrays are the caller's: no later call overwrites them. */
  parameters: Tensors;
  /** The sorted indices of each tensor that came back in part. */
  rows: Record<string, number[]>;
};
/** The server also takes a rule's name alone. */
type Named<Fields extends { optimizer?: unknown }> = Omit<Fields, "optimizer"> & {
  optimizer?: Fields["optimizer"] | string;
};

export const CONTRIBUTED_TENSORS = ["parameters", "deltas", "gradients", "buffers", "scales"] as const;

export type Settings = Sent<Named<Body<"create_session">>, "parameters">;
export type Changes = Named<Body<"configure_session">>;
export type ForkChanges = Omit<Named<Body<"fork_session">>, "name">;
export type StepFields = Sent<Omit<Body<"step">, "gradients">, "parameters" | "rows">;
export type SetFields = Omit<Body<"set_parameters">, "parameters">;
export type ReadFields = Sent<Body<"read">, "rows">;
export type ReportFields = Body<"report_metrics">;
export type Contribution = Sent<Body<"contribute">, (typeof CONTRIBUTED_TENSORS)[number]>;
export type Steering = Body<"steer_round">;
export type TokenFields = Omit<Body<"create_token">, "client">;
export type IfExists = Query<"create_session">;
/** A kept version's number or label. */
export type Version = { version?: number | string };

export type Status = Reply<"get_session">;
export type Stepped = WithTensors<Reply<"step">>;
export type Read = WithTensors<Reply<"get_parameters">>;
export type Contributed = WithTensors<Reply<"contribute">>;
export type Written = Reply<"set_parameters">;
export type HistoryRecord = Reply<"get_history">["history"][number];
export type SessionSummary = Reply<"list_sessions">["sessions"][number];
export type IssuedToken = Schemas["IssuedToken"];
