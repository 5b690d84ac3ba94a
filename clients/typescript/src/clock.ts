/** Time in seconds, on a clock that never goes back. */

export function nowS(): number {
  return performance.now() / 1000;
}

/** A timer that is set for longer than this fires at once. */
export function timerMs(seconds: number): number {
  return Math.min(Math.ceil(1000 * seconds), 2 ** 31 - 1);
}

export function sleep(seconds: number, signal: AbortSignal | undefined): Promise<void> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const abort = () => {
      clearTimeout(timer);
      reject(signal?.reason);
    };
    const timer = setTimeout(() => {
      signal?.removeEventListener("abort", abort);
      resolve();
    }, timerMs(seconds));
    signal?.addEventListener("abort", abort);
  });
}
