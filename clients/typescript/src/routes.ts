/** The routes of one session. */

import type { Query, Read, Status } from "./api.js";
import { jsonOf, withTensors } from "./bodies.js";
import { invalid } from "./errors.js";
import type { paths } from "./openapi.js";
import type { Abortable, Call, Server } from "./server.js";
import type { Received } from "./transport/messages.js";

/** What follows a session's name in a path of the OpenAPI file. */
type Suffix<Path = keyof paths> = Path extends `/v1/sessions/{name}${infer Rest}` ? Rest : never;
type Method = "GET" | "PUT" | "POST" | "PATCH" | "DELETE";
type ReadQuery = { [Field in keyof Query<"get_parameters">]?: unknown };

export class Routes {
  readonly #path: string;
  readonly #query: { name?: string };

  /** `patience` goes with every call: a participant waits out an outage, until it is aborted. */
  constructor(
    readonly server: Server,
    readonly name: string,
    readonly patience: Pick<Call, "outageS" | "signal"> = {},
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
    return this.server.call(method, this.#path + suffix, { ...call, ...this.patience, query });
  }

  async json<Reply>(method: Method, suffix: Suffix, call: Call): Promise<Reply> {
    return jsonOf(await this.call(method, suffix, call));
  }

  async tensors<Reply>(method: Method, suffix: Suffix, call: Call): Promise<Reply> {
    return withTensors(await this.call(method, suffix, call));
  }

  status({ signal }: Abortable = {}): Promise<Status> {
    return this.json("GET", "", { signal });
  }

  /** Undefined if nothing came in `waitS`. */
  async poll(query: ReadQuery, waitS: number, { signal }: Abortable = {}): Promise<Read | undefined> {
    const wait = Math.max(0, waitS);
    const received = await this.call("GET", "/parameters", {
      query: { ...query, wait },
      waitS: wait,
      signal,
    });
    return received.status === 204 ? undefined : withTensors<Read>(received);
  }
}
