// `/health`, in the header. Each answer may come from another node, so all recent ones count.

import { request } from "./api.js";
import { byId, draw, el } from "./dom.js";
import { count, words } from "./format.js";
import { poll } from "./poll.js";
import { report } from "./problems.js";

const DEADLINE_MS = 4000;
const REMEMBERED_MS = 30_000;
const FIGURES = ["status", "node"]; // every other text in a report is a check: "ok", or a problem
const recent = new Map(); // by node

const showFacts = (facts) => draw(byId("health"), facts, ([kind, text]) => el(`span.${kind}`, text));

function problemsOf(health) {
  const checks = Object.entries(health).filter(
    ([key, value]) => typeof value === "string" && !FIGURES.includes(key),
  );
  return [
    ...Object.entries(health.models).filter(([, state]) => state !== "up"),
    ...checks.filter(([, state]) => state !== "ok").map(([name, state]) => [words(name), state]),
  ].map(([name, state]) => `${recent.size > 1 ? `Node ${health.node}, ` : ""}${name}: ${state}`);
}

function show(health) {
  recent.set(health.node, { health, at: performance.now() });
  for (const [node, { at }] of recent) if (performance.now() - at > REMEMBERED_MS) recent.delete(node);
  const reports = [...recent.keys()].sort().map((node) => recent.get(node).health);
  const sum = (key) => count(reports.reduce((total, each) => total + each[key], 0));
  const unwell = reports.find(({ status }) => status !== "ok");
  showFacts([
    unwell ? ["pill.warn", words(unwell.status)] : ["pill.good", "Healthy"],
    ["fact", `${sum("calls")} of ${sum("max_calls")} calls`],
    ["fact", `${reports.length > 1 ? "nodes" : "node"} ${reports.map(({ node }) => node).join(", ")}`],
    ["fact", `loop lag ${Math.round(Math.max(...reports.map((each) => each.loop_lag_ms)))} ms`],
  ]);
  report("health", reports.flatMap(problemsOf).join(" · "));
}

function fail() {
  showFacts([["pill.bad", "Unreachable"]]);
  report("health");
}

export function watchHealth() {
  poll({ ask: () => request("GET", "health", { deadlineMs: DEADLINE_MS }), show, fail, everyMs: 1000 });
}
