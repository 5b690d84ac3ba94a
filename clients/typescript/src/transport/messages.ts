/** One attempt at a request, and its answer. */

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

type Header = (name: string) => string | null | undefined;

/** Gathers a reply that arrives in pieces, in one buffer. */
export class Download {
  readonly #status: number;
  readonly #header: Header;
  #body: Uint8Array;
  #filled = 0;

  /** `header` is asked for names in lower case. */
  constructor(status: number, header: Header) {
    this.#status = status;
    this.#header = header;
    // The length is only a first guess, since a proxy may have compressed the reply.
    this.#body = new Uint8Array(Number(header("content-length")) || 0);
  }

  add(piece: Uint8Array): void {
    if (this.#filled + piece.length > this.#body.length) {
      const larger = new Uint8Array(2 * this.#filled + piece.length);
      larger.set(this.#body.subarray(0, this.#filled));
      this.#body = larger;
    }
    this.#body.set(piece, this.#filled);
    this.#filled += piece.length;
  }

  result(): Received {
    return {
      status: this.#status,
      mediaType: (this.#header("content-type") ?? "").replace(/\s*;.*/, "").toLowerCase(),
      retryAfterS: Math.max(Number(this.#header("retry-after")) || 0, 0),
      body: this.#body.subarray(0, this.#filled),
    };
  }
}
