// One call: its figures, its picture, its recording, what came of it, and its transcript.

import { action } from "./action.js";
import { callPath, get, request, unlessGone } from "./api.js";
import { callControls } from "./call-controls.js";
import { draw, el, publishHeight, setText } from "./dom.js";
import {
  clock,
  cost,
  count,
  delay,
  isLive,
  lengthS,
  moment,
  party,
  refusalOf,
  statePill,
  valueOf,
  words,
} from "./format.js";
import { player } from "./player.js";
import { poll } from "./poll.js";
import { go, href, lastList } from "./route.js";
import { timeline } from "./timeline.js";
import { transcript } from "./transcript.js";

const SETTLES_AFTER_S = 15; // words and usage can still come in for some seconds after the end
const MOST_MISSES = 2; // the process that has a new call may take a second to store it
const SETTLED_EVERY_MS = 30_000;
const PLAIN_DETAILS = [
  ...["id", "from", "to", "forwarded_from", "verification", "model", "carrier", "carrier_call_id"],
  ...["node", "worker", "answered_by", "end_detail", "webhook", "review", "review_error"],
];

function heading(call) {
  const way = call.direction === "outbound" ? "called by" : "called";
  const who = el("bdi", { title: party(call) }, party(call));
  const about = [call.agent && `${way} ${call.agents.join(", then ")}`, moment(call.started_at)];
  return el("div", el("h1", who, statePill(call)), el("p.muted", about.filter(Boolean).join(" · ")));
}

const figuresOf = (call) => [
  ["Length", clock(lengthS(call))],
  ["Turns", call.turns],
  ["Mean delay", delay(call.mean_delay_ms)],
  ["Barge-ins", call.barge_ins],
  ["Recoveries", call.recoveries],
  ["Cost", cost(call)],
];

const detailsOf = (call) =>
  [
    ...PLAIN_DETAILS.map((key) => [words(key), call[key]]),
    ["Parameters", Object.keys(call.params).length && JSON.stringify(call.params)],
    ...Object.entries({ ...call.line_quality, ...call.usage }).map(([kind, n]) => [
      words(kind),
      n && count(n),
    ]),
    ["No price for", call.unpriced.join(", ")],
  ].filter(([, value]) => value);

const outcomeOf = (call) =>
  Object.entries(call.outcome ?? {}).map(([key, value]) => [words(key), valueOf(value)]);

const pair = ([name, value]) => el("div", el("dt", name), el("dd", el("bdi", String(value))));

function message({ at_s, name, number, message: text, recorded }) {
  const from = [name, number].filter(Boolean).map((each) => el("bdi", each));
  return el(
    "li",
    el("p.from", from, el("span.muted", `at ${clock(at_s)}${recorded ? ", recorded" : ""}`)),
    el("p", { dir: "auto" }, text),
  );
}

function noticeOf(call) {
  if (call.isGone)
    return call.state === "deleted"
      ? "This call has been deleted."
      : "The call is over, and no record of it is kept.";
  if (call.end_reason === "refused") return `This caller was turned away. ${refusalOf(call.end_detail)}.`;
  if (call.state === "interrupted")
    return "The bridge stopped without warning during this call, so its end may be missing.";
  return call.complete ? "" : "Part of this call is not in the records.";
}

const isSettled = (call) =>
  ["ended", "interrupted"].includes(call.state) &&
  call.review !== "pending" &&
  lengthS({ ...call, state: "live" }) > call.duration_s + SETTLES_AFTER_S;

/** What is still known of a call that the bridge no longer has. */
function whenGone(call) {
  if (call.isGone) return call;
  const gone = { ...call, isGone: true, has_recording: false, duration_s: lengthS(call), end_reason: null };
  if (isLive(call)) return { ...gone, state: "ended" };
  return {
    ...gone,
    state: "deleted",
    transcript: [],
    events: [],
    messages: [],
    summary: null,
    outcome: null,
  };
}

export function callView(signal, id) {
  const [title, figures, details] = [el("div.title"), el("dl.figures"), el("dl.details")];
  const [notice, summary, fields] = [el("p.notice"), el("p", { dir: "auto" }), el("dl.details")];
  const [messages, lines, sameNumber] = [
    el("ul.messages"),
    transcript(),
    el("a.more", "All calls with this number"),
  ];
  const controls = callControls(id, () => refresh(), signal);
  const recording = player(id, (atS, isPlaying) => {
    picture.moveTo(atS, isPlaying);
    lines.markPlaying(atS, isPlaying);
  });
  const picture = timeline(recording.playFrom);
  const remove = action("button.admin", "Delete", async () => {
    if (!confirm("Delete this call, its transcript and its recording for good?")) return;
    await request("DELETE", callPath(id)).catch(unlessGone);
    if (!signal.aborted) go(lastList(), { replace: true });
  });

  const back = el("a.back", { href: lastList(), title: "Back", ariaLabel: "Back" }, "←");
  const bar = el(
    "div.bar",
    el("div.heading", back, title, controls.buttons, remove),
    controls.rows,
    recording.node,
  );
  const cards = {
    review: el("section.card", el("h2", "Summary"), summary, fields),
    messages: el("section.card", el("h2", "Messages"), messages),
    picture: el("section.card", figures, picture.node),
    transcript: el("section.card", el("h2", "Transcript"), lines.node),
    details: el("section.card", el("div.heading", el("h2", "Details"), sameNumber), details),
  };
  for (const each of [remove, ...Object.values(cards)]) each.hidden = true;
  publishHeight(bar, "--bar", signal);
  let known = null;
  let misses = 0;

  function show(record) {
    if (!record && !known) {
      const text = ++misses > MOST_MISSES ? "There is no such call" : "Looking for this call…";
      return draw(title, [text], () => el("h1", text));
    }
    const follow = lines.keepNewestInView();
    const call = (known = record ?? whenGone(known));
    const hasTalk = call.state !== "deleted" && call.end_reason !== "refused" && call.state !== "queued";
    const canPlay = call.has_recording && !isLive(call);
    draw(title, [[call.state, call.end_reason, call.agents]], () => heading(call));
    controls.update(call);
    remove.hidden = call.isGone || !["ended", "interrupted"].includes(call.state);
    if (canPlay) recording.offer();
    setText(notice, noticeOf(call));
    cards.review.hidden = !call.summary && !outcomeOf(call).length;
    cards.messages.hidden = !call.messages.length;
    cards.picture.hidden = cards.transcript.hidden = !hasTalk;
    cards.details.hidden = call.state === "deleted";
    setText(summary, call.summary ?? "");
    draw(fields, outcomeOf(call), pair);
    draw(messages, call.messages, message);
    draw(figures, figuresOf(call), pair);
    draw(details, detailsOf(call), pair);
    sameNumber.href = href("/", {}, { number: party(call) });
    sameNumber.hidden = party(call) === "Unknown";
    if (!hasTalk) return;
    picture.update(call);
    lines.update(call, !recording.node.hidden && recording.playFrom);
    if (isLive(call)) follow();
  }

  const ask = () => get(callPath(id)).catch(unlessGone);
  const everyMs = () => (known && isSettled(known) ? SETTLED_EVERY_MS : 1000);
  const refresh = poll({ ask, show, everyMs, signal });
  return { node: el("div.view.call", bar, notice, Object.values(cards)) };
}
