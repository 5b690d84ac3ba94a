/** Calls to the service, with their keys and retries. */

import { addressOf, DEFAULT_URL, queryOf } from "./address.js";
import { nowS, sleep } from "./clock.js";
import { GradwireError } from "./errors.js";
import { Keys } from "./keys.js";
import { refuseUnknown, requireHeaderText, requireNotNegative } from "./options.js";
import { isTemporary, refusalIn } from "./refusals.js";
import { MEDIA_TYPE } from "./safetensors.js";
import { overFetch } from "./transport/fetch.js";
import type { Outgoing, Received } from "./transport/messages.js";
import { overNode, suitsNode } from "./transport/node.js";

export interface ClientOptions {
  /** The server's key, or a participant's token. In Node, `GRADWIRE_API_KEY` by default. */
  api_key?: string;
  /** Silence after which an attempt fails. 120 by default. */
  timeout_s?: number;
  /** How long a call goes on trying. 60 by default, and 5 at most until the server has first answered. */
  retry_s?: number;
  /** Is told when a site waits for the server, or leaves a change out. `console.warn` by default. */
  warn?: (message: string) => void;
  /** Carries every request, such as through a proxy. Without it, Node sends large bodies with `node:http`. */
  fetch?: typeof fetch;
}

export interface Abortable {
  /** Ends the call and its retries. A write may or may not have applied. */
  signal?: AbortSignal;
}

export interface Keyed extends Abortable {
  /** Your own idempotency key. Without one, the client still makes its own retries safe. */
  key?: string;
}

export interface Call extends Keyed {
  body?: Uint8Array;
  query?: object;
  minimal?: boolean;
  /** How long the server may hold the request before it answers. */
  waitS?: number;
  /** Tries for this long rather than `retry_s`, and warns that it is waiting. */
  outageS?: number;
}

const FIRST_CONTACT_S = 5;
const FIRST_PAUSE_S = 0.02;
const LONGEST_PAUSE_S = 1;
const FIRST_NOTICE_S = 2;
const NOTICE_EVERY_S = 60;

export class Server {
  readonly url: string;
  readonly warn: (message: string) => void;
  readonly #headers: Record<string, string> = { Accept: MEDIA_TYPE, "Accept-Encoding": "identity" };
  readonly #timeoutS: number;
  readonly #retryS: number;
  readonly #fetch: typeof fetch | undefined;
  readonly #keys = new Keys();
  #reached = false;

  constructor(url: string | undefined, options: ClientOptions) {
    const { api_key, timeout_s = 120, retry_s = 60, warn = console.warn, fetch, ...rest } = options;
    refuseUnknown(rest, "api_key, timeout_s, retry_s, warn and fetch");
    requireNotNegative("timeout_s", timeout_s);
    requireNotNegative("retry_s", retry_s);
    this.url = addressOf(url || variable("GRADWIRE_URL") || DEFAULT_URL);
    this.warn = warn;
    this.#timeoutS = timeout_s;
    this.#retryS = retry_s;
    this.#fetch = fetch;
    const key = (api_key || variable("GRADWIRE_API_KEY") || "").trim();
    if (key) {
      requireHeaderText("an API key", key);
      this.#headers.Authorization = `Bearer ${key}`;
    }
  }

  /** Makes one request, again and again under the same key until it gets a definite answer. */
  async call(method: string, path: string, call: Call): Promise<Received> {
    const outgoing: Outgoing = {
      method,
      url: `${this.url}/v1${path}${queryOf(call.query ?? {})}`,
      headers: { ...this.#headers },
      body: call.body,
      timeoutS: this.#timeoutS + (call.waitS ?? 0),
      signal: call.signal,
    };
    if (call.body) {
      outgoing.headers["Content-Type"] = MEDIA_TYPE;
    }
    if (call.minimal) {
      outgoing.headers.Prefer = "return=minimal";
    }
    if (method === "GET") {
      return this.#sendWithRetries(outgoing, call.outageS);
    }
    const write = (key: string, sequence: number) => {
      requireHeaderText("an idempotency key", key);
      outgoing.headers["Idempotency-Key"] = key;
      outgoing.headers["Idempotency-Sequence"] = String(sequence);
      return this.#sendWithRetries(outgoing, call.outageS);
    };
    return call.key === undefined ? this.#keys.lend(write) : write(call.key, 0);
  }

  async #sendWithRetries(outgoing: Outgoing, outageS: number | undefined): Promise<Received> {
    let failingSinceS: number | undefined;
    let pauseS = FIRST_PAUSE_S;
    let nextNoticeS = FIRST_NOTICE_S;
    while (true) {
      const outcome = await this.#attempt(outgoing);
      if (!("error" in outcome)) {
        return outcome;
      }
      failingSinceS ??= nowS();
      const failingS = nowS() - failingSinceS;
      const sleepS = outcome.retryAfterS + (pauseS * (1 + Math.random())) / 2;
      const usualS = this.#reached ? this.#retryS : Math.min(this.#retryS, FIRST_CONTACT_S);
      if (failingS + sleepS > Math.max(usualS, outageS ?? 0)) {
        throw outcome.error;
      }
      if (outageS !== undefined && failingS >= nextNoticeS) {
        this.warn(
          `gradwire is waiting for the server, after ${failingS.toFixed()} s: ${outcome.error.message}`,
        );
        nextNoticeS += NOTICE_EVERY_S;
      }
      await sleep(sleepS, outgoing.signal);
      pauseS = Math.min(2 * pauseS, LONGEST_PAUSE_S);
    }
  }

  /** A success, or a failure that a retry may cure. Any other is thrown. */
  async #attempt(outgoing: Outgoing): Promise<Received | { error: GradwireError; retryAfterS: number }> {
    outgoing.signal?.throwIfAborted();
    let received: Received;
    try {
      received = await this.#exchange(outgoing);
    } catch (failure) {
      outgoing.signal?.throwIfAborted();
      return { error: this.#noAnswer(failure as Error), retryAfterS: 0 };
    }
    this.#reached = true;
    if (received.status < 300) {
      return received;
    }
    const error = refusalIn(received, this.url);
    if (!isTemporary(received)) {
      throw error;
    }
    return { error, retryAfterS: received.retryAfterS };
  }

  #exchange(outgoing: Outgoing): Promise<Received> {
    const isOverNode = this.#fetch === undefined && suitsNode(outgoing);
    return isOverNode ? overNode(outgoing) : overFetch(outgoing, this.#fetch ?? fetch);
  }

  #noAnswer(failure: Error): GradwireError {
    const reason = (failure.cause as Error | undefined)?.message || failure.message || failure.name;
    // A browser tells a page nothing about a request that CORS has blocked.
    const origin = globalThis.location?.origin;
    const flags = origin ? `, with --cors-origin ${origin}` : "";
    const hint = this.#reached ? "" : `; is \`gradwire serve\` running there${flags}?`;
    return new GradwireError("unavailable", `no answer from ${this.url} (${reason})${hint}`);
  }
}

function variable(name: string): string | undefined {
  return globalThis.process?.env?.[name];
}
