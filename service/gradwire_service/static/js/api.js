// Calls the service, and asks for its key when it has one.

import { ask } from "./dialog.js";
import { send } from "./exchange.js";
import { forgetKey, storedKey, storeKey } from "./key.js";

const KEY_REFUSALS = {
  401: "That is not this server's key.",
  403: "That is a site's token, which is not enough: the dashboard needs the server's API key.",
};

let asking = null;
let keyRefusal = "";

/** A proxy may decode an escaped slash, so a name that holds one goes in the query. */
export function sessionPath(name, rest = "") {
  const escaped = encodeURIComponent(name);
  return /[/\\]/.test(name) ? `sessions/-${rest}?name=${escaped}` : `sessions/${escaped}${rest}`;
}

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
  while (true) {
    const key = storedKey();
    const reply = await send(path, options, key);
    if (reply.status < 300) return reply.body;
    const isKeyRefused = reply.status in KEY_REFUSALS;
    if (isKeyRefused && key !== storedKey()) continue; // Another key came while this request was out.
    if (isKeyRefused && key) {
      keyRefusal = KEY_REFUSALS[reply.status];
      forgetKey();
    } else if (reply.status === 401) {
      asking ??= askForKey().finally(() => {
        asking = null;
      });
      await asking;
    } else {
      throw refusal(reply);
    }
  }
}
