// Calls the service, and asks for its key when it has one.

import { ask } from "./dialog.js";
import { forgetKey, storedKey, storeKey } from "./key.js";
import { report } from "./trouble.js";

// A frozen server still accepts connections, so only its silence shows it.
const SILENT_MS = 3000;
// A connection may be dead though the server is back.
const GIVE_UP_MS = 30_000;
// Once it has begun, a long history may take this many times as long over a slow link.
const SLOW_BODY = 10;
const NO_ANSWER = "The server does not answer.";
const KEY_REFUSALS = {
  401: "That is not this server's key.",
  403: "That is a site's token, which is not enough: the dashboard needs the server's API key.",
};

let asking = null;
let keyRefusal = "";
let clockOffsetS = 0;

/** The server's time, in seconds. Ages and deadlines would be wrong by this machine's clock. */
export const now = () => Date.now() / 1000 + clockOffsetS;

/** A proxy may decode an escaped slash, so a name that holds one goes in the query. */
export function sessionPath(name, rest = "") {
  const escaped = encodeURIComponent(name);
  return /[/\\]/.test(name) ? `sessions/-${rest}?name=${escaped}` : `sessions/${escaped}${rest}`;
}

function urlOf(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  return given.size ? `v1/${path}${path.includes("?") ? "&" : "?"}${given}` : `v1/${path}`;
}

function setClock(response) {
  // The header has whole seconds, so only a larger difference tells anything.
  const offsetS = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
  clockOffsetS = Math.abs(offsetS) > 3 ? offsetS + 1 : 0;
}

/** One exchange, as {status, body}. The body is JSON, or a Blob for a `file` that was granted. */
async function send(path, { method = "GET", query, body, file = false, signal }, key) {
  const isUpload = body instanceof Blob;
  const headers = {
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(body && { "Content-Type": isUpload ? "application/vnd.safetensors" : "application/json" }),
  };
  const patience = new AbortController();
  // A write or a file may rightly take long.
  const isWatched = method === "GET" && !file;
  let timers = isWatched ? watch(patience) : [];
  try {
    const response = await fetch(urlOf(path, query), {
      method,
      headers,
      signal: AbortSignal.any([patience.signal, signal].filter(Boolean)),
      body: isUpload ? body : body && JSON.stringify(body),
      cache: "no-store",
    });
    timers.forEach(clearTimeout);
    timers = isWatched ? watch(patience, SLOW_BODY) : [];
    setClock(response);
    const { ok, status } = response;
    if (!ok) return { status, body: await response.json().catch(() => ({})) };
    if (status === 204) return { status };
    return { status, body: await (file ? response.blob() : response.json()) };
  } catch (error) {
    throw signal?.aborted ? error : new Error(NO_ANSWER);
  } finally {
    timers.forEach(clearTimeout);
    report(patience);
  }
}

const watch = (patience, factor = 1) => [
  setTimeout(() => report(patience, NO_ANSWER), factor * SILENT_MS),
  setTimeout(() => patience.abort(), factor * GIVE_UP_MS),
];

function refusal({ status, body }) {
  const detail = body.detail ?? `the server answered ${status}`;
  return Object.assign(new Error(detail), { status, code: body.code });
}

async function askForKey() {
  const stop = new AbortController();
  addEventListener("keychange", () => stop.abort(), { signal: stop.signal }); // A link may bring it.
  await ask({
    title: "This server needs its key",
    text: "It is the server's GRADWIRE_API_KEY. This tab keeps it until you close the tab.",
    fields: [{ label: "API key", type: "password", pattern: "[ -~]+" }],
    problem: keyRefusal,
    verb: "Unlock",
    required: true,
    signal: stop.signal,
    async act(typed) {
      const key = typed.trim();
      const reply = await send("sessions", { query: { limit: 1 } }, key);
      if (reply.status in KEY_REFUSALS) throw new Error(KEY_REFUSALS[reply.status]);
      if (reply.status !== 200) throw refusal(reply);
      storeKey(key);
    },
  });
  stop.abort();
  keyRefusal = "";
}

/** The reply's body. It waits while the user is asked for the key. */
export async function request(path, options = {}) {
  for (;;) {
    const key = storedKey();
    const reply = await send(path, options, key);
    if (reply.status < 300) return reply.body;
    if (key !== storedKey() && reply.status in KEY_REFUSALS) continue;
    if (key && reply.status in KEY_REFUSALS) {
      keyRefusal = KEY_REFUSALS[reply.status];
      forgetKey();
    } else if (reply.status === 401) {
      asking ??= askForKey().finally(() => (asking = null));
      await asking;
    } else {
      throw refusal(reply);
    }
  }
}
