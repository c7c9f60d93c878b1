// The figures of `/api/stats`, each with the filters that select the calls behind it.

import { el } from "./dom.js";
import { count, counted, delay, dollars } from "./format.js";
import { href } from "./route.js";

export const sum = (numbers) => numbers.reduce((total, n) => total + n, 0);

/** A share above zero never shows as 0%. */
export function percent(share, digits = 0) {
  const least = 10 ** -(digits + 2);
  if (share > 0 && share < least) return `<${percent(least, digits)}`;
  return share.toLocaleString(undefined, { style: "percent", maximumFractionDigits: digits });
}

const share = (part, whole, what) => (whole ? `${percent(part / whole, 1)} of ${what}` : "");

function length(s) {
  return s < 3600
    ? `${count(Math.ceil(s / 60))} min`
    : `${(s / 3600).toLocaleString(undefined, { maximumFractionDigits: 1 })} h`;
}

export function figuresOf(stats) {
  const { calls, replies, cost_usd: usd } = stats;
  const refused = stats.end_reasons.refused ?? 0;
  const failures = sum(Object.values(stats.failed_tools));
  const figure = (name, value, note, filters, tone) => ({ name, value, note, filters, tone });
  const having = (name, key, n, note, tone) => figure(name, count(n), note, { having: key }, tone);
  const slowest = (name, ms, note) => figure(name, delay(ms), ms == null ? "" : note, { min_delay_ms: ms });
  return {
    calls: figure("Calls", count(calls), calls ? `${length(stats.duration_s)} in all` : "", {}),
    refused: figure(
      "Turned away",
      count(refused),
      share(refused, calls, "calls"),
      { end_reason: "refused" },
      refused && "warn",
    ),
    messages: having("Messages", "messages", stats.messages, share(stats.messages, calls, "calls")),
    p50: slowest("Delay, p50", stats.p50_ms, `${count(replies)} ${replies === 1 ? "reply" : "replies"}`),
    p95: slowest("Delay, p95", stats.p95_ms, "1 in 20 is slower"),
    bargeIns: having("Barge-ins", "barge_ins", stats.barge_ins, share(stats.barge_ins, replies, "replies")),
    falsePauses: having(
      "False pauses",
      "false_pauses",
      stats.false_pauses,
      share(stats.false_pauses, replies, "replies"),
    ),
    failedTools: having(
      "Tool failures",
      "failed_tools",
      failures,
      failures ? `in ${counted(Object.keys(stats.failed_tools).length, "tool")}` : "",
      failures && "bad",
    ),
    cost: figure("Cost", dollars(usd), usd == null ? "" : "of priced calls", { having: "cost" }),
  };
}

export function tile({ name, value, note, filters, tone }, query) {
  const parts = [el("span.name", name), el("b", value), el("span.note", note)];
  return el(`a.tile.${tone || ""}`, { href: href("/", query, filters) }, parts);
}
