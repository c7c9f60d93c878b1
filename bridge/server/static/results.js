// Shows what the API answers to the address's filters, and dims an answer to earlier filters.

import { el, setText } from "./dom.js";
import { poll } from "./poll.js";
import { here } from "./route.js";

/**
 * Polls `ask(query)`, and calls `show(answer, isNew)`; `isNew` if the address has changed since.
 * Until then `content` is dimmed, and after a failure it is hidden.
 */
export function results(content, { ask, show, everyMs, signal }) {
  const failure = el("p.card.empty.bad", { hidden: true });
  let shownFor = null;

  const isNew = () => shownFor !== location.hash;
  const markStale = () => (content.ariaBusy = "true");

  markStale();
  const refresh = poll({
    ask: async () => ({ askedFor: location.hash, answer: await ask(here().query) }),
    show({ askedFor, answer }) {
      if (askedFor !== location.hash) return; // `follow` is about to be called
      const wasNew = isNew();
      shownFor = askedFor;
      content.ariaBusy = null;
      content.hidden = false;
      failure.hidden = true;
      show(answer, wasNew);
    },
    fail(error) {
      if (!isNew()) return;
      shownFor = null;
      setText(failure, `This cannot be shown. ${error.message}`);
      content.hidden = true;
      failure.hidden = false;
    },
    everyMs,
    signal,
  });

  function follow() {
    if (isNew()) markStale();
    refresh();
  }

  return { nodes: [failure, content], follow, markStale };
}

/** A button that keeps the focus when there is nowhere left to turn. */
export function pageButton(label, turn) {
  const button = el("button", { ariaDisabled: "true" }, label);
  let cursor = null;
  button.onclick = () => cursor == null || turn(cursor);
  return {
    node: button,
    leadTo(next) {
      cursor = next;
      button.ariaDisabled = next == null ? "true" : null;
    },
  };
}

export const table = (selector, columns, rows) =>
  el(
    selector,
    el(
      "thead",
      el(
        "tr",
        columns.map((name) => el("th", { scope: "col" }, name)),
      ),
    ),
    rows,
  );
