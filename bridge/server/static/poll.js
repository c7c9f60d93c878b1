// The one way to keep something fresh: ask, show, report a failure, and ask again.

import { report } from "./problems.js";

const RETRY_MS = 1000;
const MOST_BUSY = 0.25; // the share of its time that the bridge may spend on one slow question

/**
 * Give each answer of `ask` to `show` until `signal` aborts, pausing while the tab is hidden.
 * `everyMs` is a number, or a function that gives one.
 * Returns a function that asks at once, and drops the answer to any earlier question.
 */
export function poll({ ask, show, fail, everyMs, signal }) {
  const subject = Symbol();
  let timer;
  let latest = 0;
  let lastTookMs = 0;

  async function refresh() {
    clearTimeout(timer);
    if (signal?.aborted) return;
    const [mine, askedAt] = [++latest, performance.now()];
    const { answer, error } = await ask().then(
      (answer) => ({ answer }),
      (error) => ({ error }),
    );
    if (mine !== latest) return;
    const tookMs = performance.now() - askedAt;
    const usualMs = Math.min(tookMs, lastTookMs); // one slow answer is a stall, and no reason to ask less
    lastTookMs = error ? 0 : tookMs;
    const isExplained = error?.status === 401; // by the sign-in form
    report(subject, error && !isExplained && `${error.message}${error.mayPass ? " Trying again." : ""}`);
    try {
      if (error) fail?.(error);
      else show(answer);
    } finally {
      const periodMs = Math.max(typeof everyMs === "function" ? everyMs() : everyMs, usualMs / MOST_BUSY);
      const waitMs = error?.mayPass ? RETRY_MS : periodMs - tookMs;
      if (mine === latest) timer = setTimeout(() => document.hidden || refresh(), waitMs);
    }
  }

  document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal });
  signal?.addEventListener("abort", () => {
    latest++;
    clearTimeout(timer);
    report(subject);
  });
  refresh();
  return refresh;
}
