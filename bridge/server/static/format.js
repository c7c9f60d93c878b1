// How calls and their parts are put into words.

import { now } from "./api.js";
import { el } from "./dom.js";

const DAY_AND_TIME = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" };
const THIS_YEAR = new Intl.DateTimeFormat(undefined, DAY_AND_TIME);
const ANY_YEAR = new Intl.DateTimeFormat(undefined, { ...DAY_AND_TIME, year: "numeric" });

/** Every way in which a call ends, with its tone: a fault is bad, and a missed caller a warning. */
export const ENDINGS = {
  caller_hung_up: "",
  agent_hung_up: "",
  operator_hung_up: "",
  transferred: "",
  left_message: "",
  refused: "warn",
  silence: "warn",
  time_limit: "warn",
  cost_limit: "warn",
  shutdown: "warn",
  busy: "warn",
  no_answer: "warn",
  machine: "warn",
  dial_failed: "bad",
  no_stream: "bad",
  line_lost: "bad",
  line_stalled: "bad",
  line_flooded: "bad",
  line_malformed: "bad",
  model_failed: "bad",
  internal_error: "bad",
  interrupted: "bad",
};
const LABELS = { interrupted: "Bridge crashed", refused: "Turned away" };
const REFUSALS = {
  full: "The bridge was full",
  overloaded: "The bridge was overloaded",
  draining: "The bridge was shutting down",
  models_full: "Every model was full",
  no_agent: "There was no such agent",
  rejected: "The start hook said no",
  hook_failed: "The start hook failed",
  no_media_port: "No media port was free",
};

export const words = (code) => code.charAt(0).toUpperCase() + code.slice(1).replaceAll("_", " ");
export const clock = (s) => `${Math.floor(s / 60)}:${String(Math.floor(s % 60)).padStart(2, "0")}`;
export const delay = (ms) => (ms == null ? "–" : ms < 1e3 ? `${ms} ms` : `${(ms / 1e3).toFixed(1)} s`);
export const isLive = (call) => call.state === "live" || call.state === "ringing";
export const party = (call) => (call.direction === "outbound" ? call.to : call.from) || "Unknown";
export const link = (call) => `#/calls/${call.id}`;
export const count = (n) => n.toLocaleString();
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const refusalOf = (why) => REFUSALS[why] ?? words(why);
export const ending = (code) => ({ label: LABELS[code] ?? words(code), tone: ENDINGS[code] ?? "" });
export const valueOf = (value) =>
  typeof value === "string"
    ? value
    : ({ true: "Yes", false: "No" }[JSON.stringify(value)] ?? JSON.stringify(value));

export function dollars(usd, digits = 2) {
  const options = { minimumFractionDigits: digits, maximumFractionDigits: digits };
  return usd == null ? "–" : `$${usd.toLocaleString(undefined, options)}`;
}

export function cost({ cost_usd: usd, unpriced }) {
  return `${usd != null && unpriced.length ? "≥ " : ""}${dollars(usd, usd < 1 ? 4 : 2)}`;
}

export function moment(timestamp) {
  const date = new Date(timestamp);
  if (isNaN(date)) return timestamp;
  return (date.getFullYear() === new Date().getFullYear() ? THIS_YEAR : ANY_YEAR).format(date);
}

export function lengthS(call) {
  const sinceStart = isLive(call) ? (now() - Date.parse(call.started_at)) / 1000 : 0;
  return Math.max(call.duration_s, sinceStart);
}

/** A call's or a dial's state, or how it ended. */
export function statePill(call) {
  if (isLive(call) || call.state === "calling") return el("span.pill.live", words(call.state));
  const { label, tone } = ending(call.state === "queued" ? "queued" : (call.end_reason ?? call.state));
  return el(`span.pill.${tone}`, label);
}

// The isolates keep a right-to-left text from turning the label around it.
const quoted = (text) => (text ? `: \u2068${text}\u2069` : "");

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
    { error: "fault", timeout: "fault", cancelled: "quiet" }[e.outcome] ?? "tool",
    `${e.name}: ${e.outcome} in ${delay(e.duration_ms)}`,
  ],
  transfer: (e) => [
    e.outcome === "connected" ? "tool" : "fault",
    `Transfer to ${e.destination}: ${e.outcome.replaceAll("_", " ")}`,
  ],
  hand_over: (e) => ["tool", `Handed over to ${e.agent}`],
  message: (e) => ["tool", e.recorded ? "Recorded a message" : "Took a message"],
  listened_in: () => ["operator", "An operator listened in"],
  taken_over: () => ["operator", "An operator took over"],
  handed_back: (e) => ["operator", `The operator handed back${quoted(e.text)}`],
  operator_message: (e) => ["operator", `An operator told the agent${quoted(e.text) || " something"}`],
  stream_lost: () => ["fault", "The carrier's stream was lost"],
  stream_restored: () => ["tool", "The carrier's stream is back"],
  taken_back: (e) => ["fault", `Taken back after ${e.from_node ?? "its node"} crashed`],
  model_ready: (e) => ["quiet", `${e.model} ready in ${delay(e.setup_ms)}`],
  model_failed: (e) => ["fault", `${e.model} failed (${e.fault}) ${e.detail}`],
  recovery: (e) => ["tool", `Recovered on ${e.model} in ${delay(e.setup_ms)}`],
  underrun: (e) => ["fault", `The line ran dry for ${delay(e.gap_ms)}`],
  notice: (e) => ["quiet", [words(e.name), e.detail].filter(Boolean).join(": ")],
};

/** An event's style, its label, and when it began. */
export function describe(event) {
  const [kind, label] = EVENTS[event.type]?.(event) ?? ["quiet", words(event.type)];
  const tookMs = event.type === "reply" ? event.delay_ms : (event.duration_ms ?? 0);
  return { ...event, kind, label, starts_s: Math.max(0, event.at_s - tookMs / 1000) };
}
