/**
 * Idempotency keys for writes whose caller gave none.
 *
 * A key is used by one write at a time, with a rising sequence number. The server then needs to remember only
 * the key's latest write, where a fresh key for each write would cost it memory for every step.
 */

export class Keys {
  readonly #idle: { key: string; sequence: number }[] = [];

  /** Lends a key and its next sequence number to one write and all its retries. */
  async lend<Result>(write: (key: string, sequence: number) => Promise<Result>): Promise<Result> {
    const { key, sequence } = this.#idle.pop() ?? { key: randomKey(), sequence: 1 };
    try {
      return await write(key, sequence);
    } finally {
      this.#idle.push({ key, sequence: sequence + 1 });
    }
  }
}

/** `crypto.randomUUID` is missing from pages that are served over plain HTTP. */
function randomKey(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
