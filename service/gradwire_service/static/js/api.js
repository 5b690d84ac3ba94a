// Calls the service, and asks for its key when it has one.

import { ask } from "./dialog.js";

let asking = null;
let clockOffsetS = 0;

/** The server's time, in seconds. Ages and deadlines would be wrong by this machine's clock. */
export const now = () => Date.now() / 1000 + clockOffsetS;

/** A proxy may decode an escaped slash, so a name that holds one goes in the query. */
export function sessionPath(name, rest = "") {
  const escaped = encodeURIComponent(name);
  return /[/\\]/.test(name) ? `sessions/-${rest}?name=${escaped}` : `sessions/${escaped}${rest}`;
}

/** The key lasts as long as the tab, and is sent only as a header. */
export const hasKey = () => Boolean(sessionStorage.key);

export function useKey(key) {
  if (/^[ -~]+$/.test(key)) sessionStorage.key = key;
}

async function send(path, { method = "GET", query, body, signal }, key) {
  const headers = {
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(body && { "Content-Type": "application/json" }),
  };
  const url = `v1/${path}${query ? `${path.includes("?") ? "&" : "?"}${new URLSearchParams(query)}` : ""}`;
  try {
    return await fetch(url, {
      method,
      headers,
      signal,
      body: body && JSON.stringify(body),
      cache: "no-store",
    });
  } catch (error) {
    throw signal?.aborted ? error : new Error("The server does not answer.");
  }
}

async function refusal(response) {
  const problem = await response.json().catch(() => ({}));
  const detail = problem.detail ?? `the server answered ${response.status}`;
  return Object.assign(new Error(detail), { status: response.status, code: problem.code });
}

function askForKey() {
  return ask({
    title: "This server needs its key",
    text: "It is the server's GRADWIRE_API_KEY. This tab keeps it until you close the tab.",
    fields: [{ label: "API key", type: "password", pattern: "[ -~]+" }],
    verb: "Unlock",
    required: true,
    async act(key) {
      const response = await send("sessions", { query: { limit: 1 } }, key.trim());
      if (response.status === 401) throw new Error("That is not this server's key.");
      if (!response.ok) throw await refusal(response);
      useKey(key.trim());
    },
  });
}

export async function request(path, options = {}) {
  for (;;) {
    const key = sessionStorage.key;
    const response = await send(path, options, key);
    // The header has whole seconds, so only a larger difference tells anything.
    const offsetS = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
    clockOffsetS = Math.abs(offsetS) > 3 ? offsetS + 1 : 0;
    if (response.ok) return response;
    if (response.status !== 401) throw await refusal(response);
    if (key === sessionStorage.key) await (asking ??= askForKey().finally(() => (asking = null)));
  }
}

export const json = async (path, options) => (await request(path, options)).json();
