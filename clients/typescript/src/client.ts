/** The service, from which sessions are made or found. */

import type * as api from "./api.js";
import { jsonOf } from "./bodies.js";
import { requireBytes } from "./options.js";
import { callOf, Routes } from "./routes.js";
import { type Abortable, type ClientOptions, type Keyed, Server } from "./server.js";
import { Session } from "./session.js";

const PAGE_SESSIONS = 1000;

export class Client {
  readonly url: string;
  readonly #server: Server;

  /** The service at `url`: by default `GRADWIRE_URL` in Node, or else the local one. */
  constructor(url?: string, options: ClientOptions = {}) {
    this.#server = new Server(url, options);
    this.url = this.#server.url;
  }

  /** A handle on a session that exists. It makes no request. */
  session(name: string): Session {
    return new Session(this.#server, name);
  }

  /** Creates a session. A name in use is refused, unless `if_exists` says to "keep" or "replace" it. */
  async create(name: string, options: api.Settings & api.IfExists & Keyed = {}): Promise<Session> {
    const { if_exists, ...settings } = options;
    const call = { ...callOf(settings, ["parameters"]), query: { if_exists } };
    await new Routes(this.#server, name).call("PUT", "", call);
    return this.session(name);
  }

  /** Creates a session from a checkpoint's bytes. */
  async restore(name: string, checkpoint: Uint8Array, options: api.IfExists & Keyed = {}): Promise<Session> {
    requireBytes("a checkpoint", checkpoint);
    const { key, signal, ...query } = options;
    await new Routes(this.#server, name).call("PUT", "/checkpoint", { body: checkpoint, query, key, signal });
    return this.session(name);
  }

  /** A summary of each session, in order of name; with `search`, of those whose name holds it. */
  async sessions({ signal, ...filter }: { search?: string } & Abortable = {}): Promise<api.SessionSummary[]> {
    const sessions: api.SessionSummary[] = [];
    const query: api.Query<"list_sessions"> = { limit: PAGE_SESSIONS, ...filter };
    while (true) {
      const received = await this.#server.call("GET", "/sessions", { query, signal });
      const page = jsonOf<api.Reply<"list_sessions">>(received);
      sessions.push(...page.sessions);
      if (page.next === null) {
        return sessions;
      }
      query.after = page.next;
    }
  }
}
