/** A request over `fetch`. */

import { timerMs } from "../clock.js";
import { Download, type Outgoing, type Received } from "./messages.js";

// The server's default `--min-rate`: it ends a slower upload by itself.
const SLOWEST_BYTES_PER_S = 4096;

export async function overFetch(outgoing: Outgoing, send: typeof fetch): Promise<Received> {
  const { method, url, headers, body, timeoutS, signal } = outgoing;
  const timeout = new AbortController();
  let timer: ReturnType<typeof setTimeout> | undefined;
  const allow = (seconds: number) => {
    clearTimeout(timer);
    timer = setTimeout(() => timeout.abort(new Error("timed out")), timerMs(seconds));
  };
  try {
    // The progress of an upload cannot be seen, so it gets the time that the slowest would need.
    allow(timeoutS + (body?.length ?? 0) / SLOWEST_BYTES_PER_S);
    const response = await send(url, {
      method,
      headers,
      body: body as BodyInit | undefined,
      signal: signal ? AbortSignal.any([signal, timeout.signal]) : timeout.signal,
      cache: "no-store", // A browser's cache makes a request wait for an equal one, which may be a long poll.
      redirect: "error", // A redirect may turn a write into a GET.
    });
    const download = new Download(response.status, (name) => response.headers.get(name));
    const reader = response.body?.getReader();
    while (true) {
      allow(timeoutS);
      const piece = (await reader?.read())?.value;
      if (piece === undefined) {
        return download.result();
      }
      download.add(piece);
    }
  } finally {
    clearTimeout(timer);
  }
}
