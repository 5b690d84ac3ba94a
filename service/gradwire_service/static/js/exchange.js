// One request and its answer, and what the page says while the server is silent.

import { setClock } from "./time.js";
import { report } from "./trouble.js";

// A frozen server still accepts connections, so only its silence shows it.
const SILENT_MS = 3000;
// A connection may be dead though the server is back.
const GIVE_UP_MS = 30_000;
// Once it has begun, a long history may take this many times as long over a slow link.
const SLOW_BODY = 10;
const NO_ANSWER = "The server does not answer.";

/** Reports a long silence, and aborts its `signal` after a longer one. */
class Watchdog {
  #controller = new AbortController();
  #timers = [];
  signal = this.#controller.signal;

  restart(factor = 1) {
    this.#timers.forEach(clearTimeout);
    this.#timers = [
      setTimeout(() => report(this, NO_ANSWER), factor * SILENT_MS),
      setTimeout(() => this.#controller.abort(), factor * GIVE_UP_MS),
    ];
  }

  stop() {
    this.#timers.forEach(clearTimeout);
    report(this);
  }
}

function urlOf(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  return given.size ? `v1/${path}${path.includes("?") ? "&" : "?"}${given}` : `v1/${path}`;
}

/** Gives {status, body}. The body is JSON, or a Blob for a `file` that was granted. */
export async function send(path, { method = "GET", query, body, file = false, signal }, key) {
  const isUpload = body instanceof Blob;
  const headers = {
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(body && { "Content-Type": isUpload ? "application/vnd.safetensors" : "application/json" }),
  };
  // A write or a file may rightly take long.
  const watchdog = method === "GET" && !file ? new Watchdog() : null;
  watchdog?.restart();
  try {
    const response = await fetch(urlOf(path, query), {
      method,
      headers,
      signal: AbortSignal.any([watchdog?.signal, signal].filter(Boolean)),
      body: isUpload ? body : body && JSON.stringify(body),
      cache: "no-store",
    });
    watchdog?.restart(SLOW_BODY);
    setClock(response);
    const { ok, status } = response;
    if (!ok) return { status, body: await response.json().catch(() => ({})) };
    if (status === 204) return { status };
    return { status, body: await (file ? response.blob() : response.json()) };
  } catch (error) {
    throw signal?.aborted ? error : new Error(NO_ANSWER);
  } finally {
    watchdog?.stop();
  }
}
