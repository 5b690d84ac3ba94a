// Keeps a view fresh, and says so on the page while it cannot.

const failures = new Map();

function report(task, error) {
  if (error) failures.set(task, error.message);
  else failures.delete(task);
  const [message] = failures.values();
  const banner = document.getElementById("trouble");
  const text = message ? `Not up to date; trying again. ${message}` : "";
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !message;
}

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
  (async () => {
    while (!signal?.aborted) {
      hurried = false;
      try {
        if (!document.hidden) await task();
        report(task);
      } catch (error) {
        if (!signal?.aborted) report(task, error);
      }
      if (!hurried) await new Promise((resolve) => setTimeout((wake = resolve), pauseMs));
    }
    report(task);
  })();
  return hurry;
}
