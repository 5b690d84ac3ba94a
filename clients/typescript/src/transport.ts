/** One attempt at a request, over `fetch`. */

export interface Outgoing {
  method: string;
  url: string;
  headers: Record<string, string>;
  body: Uint8Array | undefined;
  /** It bounds silence, not the transfer. */
  timeoutS: number;
  signal: AbortSignal | undefined;
}

export interface Received {
  status: number;
  mediaType: string;
  retryAfterS: number;
  body: Uint8Array;
}

const PIECE_BYTES = 1 << 20;
const LEAST_STREAMED_BYTES = 1 << 16;
// The server's default `--min-rate`: it ends a slower upload by itself.
const SLOWEST_BYTES_PER_S = 4096;
// A timer that is set for longer fires at once.
const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** Aborts its `signal` after a silence, or when the caller's signal is aborted. */
class Watchdog {
  readonly #controller = new AbortController();
  readonly #outgoing: Outgoing;
  readonly #follow = () => this.#controller.abort(this.#outgoing.signal?.reason);
  #timer: ReturnType<typeof setTimeout> | undefined;
  #stopped = false;
  readonly signal = this.#controller.signal;

  constructor(outgoing: Outgoing) {
    this.#outgoing = outgoing;
    outgoing.signal?.addEventListener("abort", this.#follow);
  }

  restart(extraS = 0): void {
    clearTimeout(this.#timer);
    if (!this.#stopped) {
      const ms = Math.min(1000 * (this.#outgoing.timeoutS + extraS), LONGEST_TIMER_MS);
      this.#timer = setTimeout(() => this.#controller.abort(new Error("timed out")), ms);
    }
  }

  stop(): void {
    this.#stopped = true;
    clearTimeout(this.#timer);
    this.#outgoing.signal?.removeEventListener("abort", this.#follow);
  }
}

export async function exchange(outgoing: Outgoing): Promise<Received> {
  outgoing.signal?.throwIfAborted();
  const watchdog = new Watchdog(outgoing);
  try {
    const response = await fetch(outgoing.url, {
      method: outgoing.method,
      signal: watchdog.signal,
      // A browser's cache makes a request wait for an equal one, which may be a long poll.
      cache: "no-store",
      // A redirect may turn a write into a GET. With these two, Node also keeps no second copy of the body.
      redirect: "error",
      window: null,
      ...upload(outgoing, watchdog),
    });
    return {
      status: response.status,
      mediaType: (response.headers.get("Content-Type") ?? "").replace(/\s*;.*/, "").toLowerCase(),
      retryAfterS: Math.max(Number(response.headers.get("Retry-After")) || 0, 0),
      body: await download(response, watchdog),
    };
  } finally {
    watchdog.stop();
  }
}

/** Node copies a body that is given as bytes several times, and sends a stream's pieces as they are. */
function upload({ url, headers, body }: Outgoing, watchdog: Watchdog): RequestInit & { duplex?: "half" } {
  const size = body?.length ?? 0;
  if (body === undefined || size < LEAST_STREAMED_BYTES || !canStream(url)) {
    watchdog.restart(size / SLOWEST_BYTES_PER_S); // The progress of such an upload cannot be seen.
    return { headers, body: body as BodyInit | undefined };
  }
  let sent = 0;
  const pieces = new ReadableStream<Uint8Array>({
    pull(controller) {
      watchdog.restart();
      controller.enqueue(body.subarray(sent, sent + PIECE_BYTES));
      sent += PIECE_BYTES;
      if (sent >= size) {
        controller.close();
      }
    },
  });
  return {
    headers: { ...headers, "Content-Length": String(size) },
    body: pieces,
    duplex: "half",
    credentials: "omit", // Or else a 401 would be reported as a network error.
  };
}

let keepsLength: boolean | undefined;

/** Browsers drop this header, and refuse to stream an upload over HTTP/1.1. */
function canStream(url: string): boolean {
  keepsLength ??= new Request(url, { headers: { "Content-Length": "0" } }).headers.has("Content-Length");
  return keepsLength;
}

async function download(response: Response, watchdog: Watchdog): Promise<Uint8Array> {
  // The length is only a first guess, since a proxy may have compressed the reply.
  let body = new Uint8Array(Number(response.headers.get("Content-Length")) || 0);
  let filled = 0;
  const reader = response.body?.getReader();
  while (true) {
    watchdog.restart();
    const piece = (await reader?.read())?.value;
    if (piece === undefined) {
      return body.subarray(0, filled);
    }
    if (filled + piece.length > body.length) {
      const larger = new Uint8Array(2 * filled + piece.length);
      larger.set(body.subarray(0, filled));
      body = larger;
    }
    body.set(piece, filled);
    filled += piece.length;
  }
}
