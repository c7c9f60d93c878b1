// Which calls the address selects, as the API's filters.

import { get, now } from "./api.js";

const FILTERS = [
  ...["q", "agent", "end_reason", "since", "until", "number", "having", "refusal"],
  ...["failed_tool", "outcome", "min_delay_ms", "min_cost_usd"],
];

/** A name, and how many midnights ago each period begins and ends. */
export const PERIODS = {
  all: ["All time"],
  today: ["Today", 0],
  yesterday: ["Yesterday", 1, 0],
  "7d": ["Last 7 days", 6],
  "30d": ["Last 30 days", 29],
  "90d": ["Last 90 days", 89],
};

function midnight(daysAgo) {
  if (daysAgo === undefined) return "";
  const today = new Date(now());
  return new Date(today.getFullYear(), today.getMonth(), today.getDate() - daysAgo).toISOString();
}

export function periodOf(query, usual) {
  if (query.has("since") || query.has("until")) return "custom";
  return Object.hasOwn(PERIODS, query.get("period")) ? query.get("period") : usual;
}

/** Only calls that are over, in lists and figures alike, so that a figure and its list agree. */
export function selectionOf(query, usualPeriod) {
  const [, from, to] = PERIODS[periodOf(query, usualPeriod)] ?? [];
  const given = FILTERS.filter((key) => query.get(key)?.trim()).map((key) => [key, query.get(key).trim()]);
  return { since: midnight(from), until: midnight(to), ...Object.fromEntries(given), state: "past" };
}

export function getStats(selection) {
  return get("api/stats", { ...selection, time_zone: Intl.DateTimeFormat().resolvedOptions().timeZone });
}
