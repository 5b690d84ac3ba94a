// Keeps a view fresh, and says so on the page while it cannot.

import { report } from "./trouble.js";

/** Runs `task` now and after each pause, until `signal`. The function that it returns skips a pause. */
export function poll(task, pauseMs, signal) {
  let hurried = false;
  let wake = () => {};
  const hurry = () => {
    hurried = true;
    wake();
  };
  document.addEventListener("visibilitychange", hurry, { signal });
  signal?.addEventListener("abort", hurry);
  async function repeat() {
    while (!signal?.aborted) {
      hurried = false;
      try {
        if (!document.hidden) await task();
        report(task);
      } catch (error) {
        if (!signal?.aborted) report(task, error.message);
      }
      if (hurried) continue;
      const pause = Promise.withResolvers();
      wake = pause.resolve;
      setTimeout(wake, pauseMs);
      await pause.promise;
    }
    report(task);
  }
  repeat();
  return hurry;
}
