/** One named optimizer on the service. */

import type * as api from "./api.js";
import { CONTRIBUTED_TENSORS } from "./api.js";
import { nowS } from "./clock.js";
import { GradwireError, hasCode, quoted } from "./errors.js";
import { requireNotNegative } from "./options.js";
import { callOf, Routes } from "./routes.js";
import type { Abortable, Keyed, Server } from "./server.js";
import { type RoundsOptions, rounds } from "./site/participant.js";
import type { Round } from "./site/round.js";
import type { TensorsLike } from "./tensors.js";

export type StepOptions = api.StepFields & Keyed & { minimal?: boolean };
export type ParametersOptions = Pick<api.Query<"get_parameters">, "after" | "dtype"> &
  api.Version &
  Abortable & { timeout_s?: number };

export class Session {
  readonly name: string;
  readonly #routes: Routes;

  constructor(server: Server, name: string) {
    this.name = name;
    this.#routes = new Routes(server, name);
  }

  /** Applies `gradients`, and returns the tensors that were stepped, or none if `minimal`. */
  async step(gradients: TensorsLike, { minimal, ...fields }: StepOptions = {}): Promise<api.Stepped> {
    const call = callOf({ ...fields, gradients }, ["gradients", "parameters", "rows"]);
    return this.#routes.tensors("POST", "/step", { ...call, minimal });
  }

  /** The current parameters, or a kept `version`. With `after`, it waits up to `timeout_s` for a higher one. */
  async parameters({ timeout_s = 3600, signal, ...query }: ParametersOptions = {}): Promise<api.Read> {
    if (query.after === undefined || query.version !== undefined) {
      return this.#routes.tensors("GET", "/parameters", { query, signal });
    }
    requireNotNegative("timeout_s", timeout_s);
    const read = await this.#routes.poll(query, nowS() + timeout_s, { signal });
    if (read) {
      return read;
    }
    const message = `session ${quoted(this.name)} did not pass version ${query.after} in ${timeout_s} s`;
    throw new GradwireError("timeout", message);
  }

  /** Sets some tensors or all. The optimizer's state stays, and new names need `add`. */
  async setParameters(parameters: TensorsLike, options: api.SetFields & Keyed = {}): Promise<api.Written> {
    return this.#routes.json("PUT", "/parameters", callOf({ ...options, parameters }, ["parameters"]));
  }

  /** The tensors in `names`, whole, and the given `rows` of others. */
  async read(options: api.ReadFields & Abortable): Promise<api.Read> {
    return this.#routes.tensors("POST", "/read", callOf(options, ["rows"]));
  }

  /** The version, step count, resolved settings, tensors and open round. */
  async status(options: Abortable = {}): Promise<api.Status> {
    return this.#routes.status(options);
  }

  /** Changes settings from the next step on. `null` turns one off. */
  async configure(changes: api.Changes & Keyed): Promise<api.Status> {
    return this.#routes.json("PATCH", "", callOf(changes));
  }

  /** Deletes the session, its history and its tokens. */
  async delete({ signal }: Abortable = {}): Promise<void> {
    // Named by its id, so that a retry cannot delete a newer session of the same name.
    const { id } = await this.status({ signal });
    try {
      await this.#routes.call("DELETE", "", { query: { id }, signal });
    } catch (error) {
      if (!hasCode(error, "not_found")) {
        throw error;
      }
    }
  }

  /** A new session from this one, with any settings changed. */
  async fork(name: string, options: api.ForkChanges & api.IfExists & Keyed = {}): Promise<Session> {
    const fork = new Session(this.#routes.server, name);
    const { if_exists, ...request } = { ...options, name };
    await this.#routes.call("POST", "/fork", { ...callOf(request), query: { if_exists } });
    return fork;
  }

  /** The session as one safetensors file, which `decode` opens and `Client.restore` takes. */
  async checkpoint({ signal, ...query }: api.Version & Abortable = {}): Promise<Uint8Array> {
    return (await this.#routes.call("GET", "/checkpoint", { query, signal })).body;
  }

  /** One record a version, oldest first. */
  async history({
    signal,
    ...query
  }: api.Query<"get_history"> & Abortable = {}): Promise<api.HistoryRecord[]> {
    const records: api.HistoryRecord[] = [];
    while (true) {
      const page = await this.#routes.json<api.Reply<"get_history">>("GET", "/history", { query, signal });
      records.push(...page.history);
      query.limit &&= query.limit - page.history.length;
      if (page.next === null || query.limit === 0) {
        return records;
      }
      query.after = page.next;
    }
  }

  /** Adds evaluation metrics to the history of a version, by default the current one. */
  async report(metrics: api.ReportFields["metrics"], options: api.Version & Keyed = {}): Promise<void> {
    await this.#routes.call("POST", "/history", callOf({ ...options, metrics }));
  }

  /** Each round that this site may join, in any federated mode. It ends at a spent privacy budget. */
  rounds(options: RoundsOptions = {}): AsyncGenerator<Round, void> {
    return rounds(this.#routes, options);
  }

  /** Contributes one of `parameters`, `deltas` and `gradients` to a federated session. */
  async submit(contribution: api.Contribution & Keyed): Promise<api.Contributed> {
    return this.#routes.tensors("POST", "/updates", callOf(contribution, CONTRIBUTED_TENSORS));
  }

  /** Closes or abandons the open round, or sets its `cohort`. */
  async steerRound(steering: api.Steering & Keyed): Promise<api.Written> {
    return this.#routes.json("POST", "/round", callOf(steering));
  }

  /** A participant's `token`. It reads this session, and contributes to it as `client`. */
  async createToken(client: string, options: api.TokenFields & Abortable = {}): Promise<api.IssuedToken> {
    return this.#routes.json("POST", "/tokens", callOf({ ...options, client }));
  }

  /** Revokes the tokens of one `client`, or the one token with this `id`. */
  async revokeTokens({ signal, ...query }: api.Query<"revoke_tokens"> & Abortable): Promise<void> {
    await this.#routes.call("DELETE", "/tokens", { query, signal });
  }
}
