// How calls and their parts are put into words.

import { now } from "./api.js";
import { el } from "./dom.js";

const FAULTS = /^(interrupted|no_stream|line_|model_failed|internal_error|dial_failed)/;
const LIMITS = /^(silence|time_limit|cost_limit|shutdown|busy|no_answer|machine)/;
const DAY_AND_TIME = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };

export const words = (code) => code.charAt(0).toUpperCase() + code.slice(1).replaceAll("_", " ");
export const clock = (s) => `${Math.floor(s / 60)}:${String(Math.floor(s % 60)).padStart(2, "0")}`;
export const delay = (ms) => (ms == null ? "–" : ms < 1e3 ? `${ms} ms` : `${(ms / 1e3).toFixed(1)} s`);
export const isLive = (call) => call.state === "live" || call.state === "ringing";
export const party = (call) => (call.direction === "outbound" ? call.to : call.from) || "Unknown";
export const link = (call) => `#/calls/${call.id}`;

export function cost({ cost_usd: usd, unpriced }) {
  return usd == null ? "–" : `${unpriced.length ? "≥ " : ""}$${usd.toFixed(usd < 1 ? 4 : 2)}`;
}

export function started(call) {
  const date = new Date(call.started_at);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return date.toLocaleString(undefined, { ...DAY_AND_TIME, year });
}

export function lengthS(call) {
  const sinceStart = isLive(call) ? (now() - Date.parse(call.started_at)) / 1000 : 0;
  return Math.max(call.duration_s, sinceStart);
}

export function outcome(call) {
  const code = call.end_reason ?? call.state;
  const tone = isLive(call) ? "live" : FAULTS.test(code) ? "bad" : LIMITS.test(code) ? "warn" : "";
  return el(`span.pill.${tone}`, words(code));
}

const EVENTS = {
  reply: (e) => ["delay", `Answered after ${delay(e.delay_ms)}`],
  barge_in: (e) => [
    "barge",
    `Barge-in${e.cause === "key" ? " by key" : ""}` +
      (e.delay_ms == null ? "" : `, silenced in ${delay(e.delay_ms)}`),
  ],
  false_pause: () => ["quiet", "Paused for a noise, then went on"],
  backchannel: () => ["quiet", "Paused for an \u201cmm-hm\u201d, then went on"],
  keys: (e) => ["keys", `Keys ${e.keys}`],
  tool: (e) => [
    /ok|repeated/.test(e.outcome) ? "tool" : "fault",
    `${e.name}: ${e.outcome} in ${delay(e.duration_ms)}`,
  ],
  transfer: (e) => ["tool", `Transfer to ${e.destination}: ${e.outcome.replaceAll("_", " ")}`],
  model_ready: (e) => ["quiet", `${e.model} ready in ${delay(e.setup_ms)}`],
  model_failed: (e) => ["fault", `${e.model} failed (${e.fault}) ${e.detail}`],
  recovery: (e) => ["tool", `Recovered on ${e.model} in ${delay(e.setup_ms)}`],
  underrun: (e) => ["fault", `The line ran dry for ${delay(e.gap_ms)}`],
  notice: (e) => ["quiet", `${words(e.name)} ${e.detail}`],
};

/** An event's style, its label, and when it began. */
export function describe(event) {
  const [kind, label] = EVENTS[event.type]?.(event) ?? ["quiet", words(event.type)];
  const tookMs = event.type === "reply" ? event.delay_ms : (event.duration_ms ?? 0);
  return { ...event, kind, label, starts_s: Math.max(0, event.at_s - tookMs / 1000) };
}
