/** The routes of one session. */

import type { Read, Status } from "./api.js";
import { bodyOf, jsonOf, withTensors } from "./bodies.js";
import { nowS } from "./clock.js";
import { invalid } from "./errors.js";
import type { paths } from "./openapi.js";
import type { Abortable, Call, Keyed, Server } from "./server.js";
import type { Received } from "./transport/messages.js";

/** What follows a session's name in a path of the OpenAPI file. */
type Suffix<Path = keyof paths> = Path extends `/v1/sessions/{name}${infer Rest}` ? Rest : never;
type Method = "GET" | "PUT" | "POST" | "PATCH" | "DELETE";

const POLL_S = 30;

/** With this in its query, a request starts no federated round: no cohort is drawn, and no deadline begins. */
export const ONLY_LOOKING = { until_version: 0 };

/** A call whose body has all of `request` but the client's own options. */
export function callOf<Request extends object>(
  { key, signal, ...request }: Keyed & Request,
  tensorFields?: readonly string[],
): Call {
  return { key, signal, body: bodyOf(request, tensorFields) };
}

/** A long poll that ends by `endS`. */
export function waitUntil(endS: number, query: object): Call {
  const waitS = Math.max(0, Math.min(POLL_S, endS - nowS()));
  return { query: { ...query, wait: waitS }, waitS };
}

export class Routes {
  readonly #path: string;
  readonly #query: { name?: string };

  /** `everyCall` is added to each call. With it a participant waits out an outage, until it is aborted. */
  constructor(
    readonly server: Server,
    readonly name: string,
    readonly everyCall: Pick<Call, "outageS" | "signal"> = {},
  ) {
    // A URL cannot hold half of a surrogate pair, and would name another session.
    if (typeof name !== "string" || ["", ".", ".."].includes(name) || /\p{Surrogate}/u.test(name)) {
      throw invalid(`${JSON.stringify(name)} cannot be a session's name`);
    }
    // A proxy may decode an escaped slash, and the path might then lead to another session.
    const isInQuery = /[/\\]/.test(name) || name === "-";
    this.#path = isInQuery ? "/sessions/-" : `/sessions/${encodeURIComponent(name)}`;
    this.#query = isInQuery ? { name } : {};
  }

  call(method: Method, suffix: Suffix, call: Call): Promise<Received> {
    const query = { ...call.query, ...this.#query };
    return this.server.call(method, this.#path + suffix, { ...call, ...this.everyCall, query });
  }

  async json<Reply>(method: Method, suffix: Suffix, call: Call): Promise<Reply> {
    return jsonOf(await this.call(method, suffix, call));
  }

  async tensors<Reply>(method: Method, suffix: Suffix, call: Call): Promise<Reply> {
    return withTensors(await this.call(method, suffix, call));
  }

  status({ signal }: Abortable = {}): Promise<Status> {
    return this.json("GET", "", { query: ONLY_LOOKING, signal });
  }

  /** Waits for the parameters that `query` describes. Undefined if they have not come by `endS`. */
  async poll(query: object, endS: number, { signal }: Abortable = {}): Promise<Read | undefined> {
    do {
      const received = await this.call("GET", "/parameters", { ...waitUntil(endS, query), signal });
      if (received.status !== 204) {
        return withTensors<Read>(received);
      }
    } while (nowS() < endS);
    return undefined;
  }
}
