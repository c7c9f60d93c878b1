// The controls that choose calls. They only write the address, and show what it says.

import { draw, el, offer } from "./dom.js";
import { ENDINGS, delay, dollars, ending, refusalOf, words } from "./format.js";
import { poll } from "./poll.js";
import { go, here, href } from "./route.js";
import { PERIODS, getStats, periodOf, selectionOf } from "./selection.js";
import { session } from "./session.js";

const TYPING_MS = 200;
const AGENTS_EVERY_MS = 600_000;
const HAVING = {
  messages: "With a message",
  barge_ins: "With a barge-in",
  false_pauses: "With a false pause",
  failed_tools: "With a failed tool",
  cost: "With a cost",
};
// Filters that a figure or a link sets. They have no control but a way to take them off.
const CHIPS = {
  number: (number) => `Number ${number}`,
  having: (what) => HAVING[what] ?? what,
  refusal: refusalOf,
  failed_tool: (name) => `${name} failed`,
  outcome: (pair) => words(pair).replace(":", ": "),
  min_delay_ms: (ms) => `A reply took ${delay(Number(ms))} or more`,
  min_cost_usd: (usd) => `Cost ${dollars(Number(usd))} or more`,
};
const seenAgents = new Set(); // the config may no longer have them, and a viewer cannot read it

function asLocalTime(timestamp) {
  const date = new Date(timestamp || NaN);
  return isNaN(date) ? "" : new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

/** `onTyping` is told that the box has changed, some time before the address does. */
export function filterBar(signal, usualPeriod, onTyping) {
  const placeholder = "Search words or numbers";
  const search = el("input", {
    type: "search",
    placeholder,
    ariaLabel: placeholder,
    maxLength: 200,
    dir: "auto",
  });
  const [period, agent, reason] = ["Period", "Agent", "Ending"].map((ariaLabel) =>
    el("select", { ariaLabel }),
  );
  const [since, until] = ["From", "Until"].map((ariaLabel) =>
    el("input", { type: "datetime-local", ariaLabel }),
  );
  const [range, chips] = [el("div.range", since, "to", until), el("div.chips")];
  let typing;

  /** Any change takes along what is in the box, and goes back to the first page. */
  function change(changes, options) {
    clearTimeout(typing);
    const { path, query } = here();
    go(href(path, query, { q: search.value, before: "", ...changes }), options);
  }

  function applyTyping() {
    const { query } = here();
    const isSame = search.value === (query.get("q") ?? "");
    const before = isSame ? query.get("before") : "";
    change({ before }, { replace: isSame || query.has("q") }); // a search is one step of history
  }

  function offerAgents() {
    const chosen = here().query.get("agent") ?? "";
    const names = new Set([...session.agents.map(({ name }) => name), ...seenAgents, chosen]);
    names.delete("");
    offer(agent, [["", "All agents"], ...[...names].sort().map((name) => [name, name])], chosen);
  }

  function chip([key, value]) {
    const label = CHIPS[key](value);
    function onclick() {
      reason.focus();
      change({ [key]: "" });
    }
    return el("button.chip", { ariaLabel: `Remove the filter: ${label}`, onclick }, el("bdi", label), "×");
  }

  function follow() {
    const { query } = here();
    const chosen = periodOf(query, usualPeriod);
    clearTimeout(typing);
    if (search.value !== (query.get("q") ?? "")) search.value = query.get("q") ?? "";
    offer(
      period,
      [...Object.entries(PERIODS).map(([key, [name]]) => [key, name]), ["custom", "From, to"]],
      chosen,
    );
    const endings = Object.keys(ENDINGS).map((code) => [code, ending(code).label]);
    offer(reason, [["", "Any ending"], ...endings], query.get("end_reason") ?? "");
    offerAgents();
    range.hidden = chosen !== "custom";
    for (const [key, input] of Object.entries({ since, until })) {
      if (input !== document.activeElement) input.value = asLocalTime(query.get(key));
    }
    draw(
      chips,
      [...query].filter(([key]) => Object.hasOwn(CHIPS, key)),
      chip,
    );
  }

  search.oninput = () => {
    clearTimeout(typing);
    onTyping();
    typing = setTimeout(applyTyping, TYPING_MS);
  };
  search.onkeydown = ({ key, isComposing }) => void (key === "Enter" && !isComposing && applyTyping());
  agent.onchange = () => change({ agent: agent.value });
  reason.onchange = () => change({ end_reason: reason.value, refusal: "" });
  period.onchange = () => {
    if (period.value !== "custom") return change({ period: period.value, since: "", until: "" });
    const shown = selectionOf(here().query, usualPeriod);
    change({
      period: "",
      since: shown.since || selectionOf(new URLSearchParams(), "7d").since,
      until: shown.until,
    });
  };
  for (const [key, input] of Object.entries({ since, until })) {
    input.onchange = () =>
      change({ [key]: input.value && new Date(input.value).toISOString() }, { replace: true });
  }
  signal.addEventListener("abort", () => clearTimeout(typing));

  function learnAgents(names) {
    for (const name of names) seenAgents.add(name);
    offerAgents();
  }

  follow();
  if (session.role === "viewer" && !seenAgents.size) {
    const show = ({ agents }) => learnAgents(Object.keys(agents));
    poll({ ask: () => getStats({}), show, everyMs: AGENTS_EVERY_MS, signal });
  }
  const node = el("div.filters", { role: "search" }, search, period, agent, reason, range, chips);
  return { node, follow, applyTyping, learnAgents };
}
