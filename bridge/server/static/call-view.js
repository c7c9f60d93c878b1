// One call: its figures, its picture, its recording and its transcript.

import { address, callPath, get, request } from "./api.js";
import { action, draw, el } from "./dom.js";
import { clock, cost, delay, isLive, lengthS, outcome, party, started, words } from "./format.js";
import { timeline } from "./timeline.js";
import { drawTranscript } from "./transcript.js";

export const hangUpButton = (id) =>
  action("button.danger", "Hang up", () => request("POST", `${callPath(id)}/hangup`));

const deleteButton = (id) =>
  action("button", "Delete", async () => {
    if (!confirm("Delete this call, its transcript and its recording for good?")) return;
    await request("DELETE", callPath(id));
    location.hash = "#/";
  });

function heading(call) {
  const way = call.direction === "outbound" ? "called by" : "called";
  return el(
    "div.heading",
    el(
      "div",
      el("h1", el("bdi", party(call)), outcome(call)),
      el("p.muted", `${way} ${call.agent} · ${started(call)}`),
    ),
    (isLive(call) ? hangUpButton : deleteButton)(call.id),
  );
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
    ...["id", "from", "to", "model", "carrier", "carrier_call_id", "node", "answered_by"]
      .concat("end_detail", "webhook", "review", "review_error")
      .map((key) => [words(key), call[key]]),
    ["Parameters", Object.keys(call.params).length && JSON.stringify(call.params)],
    ...Object.entries(call.usage).map(([kind, n]) => [words(kind), n && n.toLocaleString()]),
    ["No price for", call.unpriced.join(", ")],
  ].filter(([, value]) => value);

const outcomeFieldsOf = (call) =>
  Object.entries(call.outcome ?? {}).map(([key, value]) => [
    words(key),
    typeof value === "string" ? value : JSON.stringify(value),
  ]);

const pair = ([name, value]) => el("div", el("dt", name), el("dd", String(value)));

export function callView(id) {
  const [top, figures, details] = [el("div"), el("dl.figures"), el("dl.details")];
  const player = el("audio", { controls: true, hidden: true, preload: "metadata" });
  const gaps = el("p.bad", { hidden: true }, "Part of this call is not in the records.");
  const lines = el("ol.transcript");
  const [summary, fields] = [el("p", { dir: "auto" }), el("dl.details")];
  const review = el("section.card", { hidden: true }, el("h2", "Summary"), summary, fields);
  const picture = timeline(seek);
  let settled = false;

  function seek(atS) {
    if (player.hidden) return;
    player.currentTime = atS;
    player.play().catch(() => {}); // the player shows its own failure
  }
  player.ontimeupdate = () => picture.moveTo(player.currentTime, !player.paused);

  async function refresh() {
    if (settled) return;
    const call = await get(callPath(id));
    const { state, end_reason } = call;
    draw(top, [{ state, end_reason }], () => heading(call));
    draw(figures, figuresOf(call), pair);
    draw(details, detailsOf(call), pair);
    review.hidden = !call.summary;
    draw(summary, [call.summary ?? ""], (text) => el("span", text));
    draw(fields, outcomeFieldsOf(call), pair);
    picture.update(call);
    drawTranscript(lines, call, call.has_recording && seek);
    gaps.hidden = call.complete;
    if (call.has_recording && !isLive(call) && player.hidden) {
      Object.assign(player, { src: address(`${callPath(id)}/recording`), hidden: false });
    }
    // Words and usage can still come in for some seconds after the end.
    settled = !isLive(call) && lengthS({ ...call, state: "live" }) > call.duration_s + 15;
    settled &&= call.review !== "pending";
  }

  const node = el(
    "div.view",
    el("a.back", { href: "#/" }, "← All calls"),
    top,
    el("section.card", figures, picture.node, player),
    review,
    el("section.card", el("h2", "Transcript"), gaps, lines),
    el("section.card", el("h2", "Details"), details),
  );
  return { node, refresh };
}
