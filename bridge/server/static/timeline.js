// One call as a picture: caller, agent and events on a time axis.

import { draw, el } from "./dom.js";
import { clock, delay, describe, isLive, lengthS } from "./format.js";

const LEAST_PX_PER_S = 12; // a longer call scrolls
const TICKS_S = [1, 2, 5, 10];
const LIVE_STEP_S = 20; // the axis of a live call grows in steps, so that it mostly stands still
const LEGEND = {
  delay: "Reply delay",
  barge: "Barge-in",
  tool: "Tool",
  keys: "Keys",
  operator: "Operator",
  fault: "Fault",
};

export function timeline(seek) {
  const shapes = el("div");
  const playhead = el("div.playhead", { hidden: true });
  const plot = el("div.plot", shapes, playhead);
  const scroller = el("div.scroller", { tabIndex: 0, role: "group", ariaLabel: "Timeline" }, plot);
  const names = el(
    "div.lanes",
    ["Caller", "Agent", "Events"].map((name) => el("span", name)),
  );
  const keys = Object.entries(LEGEND).map(([kind, name]) => el(`span.${kind}`, el("i.dot"), name));
  let axisS = 1;
  let wasLive = false;
  const percent = (s) => `${(100 * s) / axisS}%`;

  plot.onclick = ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    seek(((clientX - left) / width) * axisS);
  };

  function shape({ kind, from, to, title = "", text }) {
    const style = { left: percent(from), width: to == null ? "" : percent(Math.max(0, to - from)) };
    return el(`div.shape.${kind}`, { title, style }, !!text && el("span", { dir: "auto" }, text));
  }

  function moveTo(atS, follow) {
    playhead.hidden = false;
    playhead.style.left = percent(Math.min(atS, axisS));
    const x = playhead.offsetLeft - scroller.scrollLeft;
    if (follow && (x < 0 || x > scroller.clientWidth)) scroller.scrollLeft += x - 40;
  }

  function update(call) {
    const endS = Math.max(lengthS(call), 1);
    const atEnd = scroller.scrollLeft + scroller.clientWidth >= playhead.offsetLeft;
    axisS = isLive(call) ? Math.ceil(endS / LIVE_STEP_S) * LIVE_STEP_S : endS;
    plot.style.minWidth = `${axisS * LEAST_PX_PER_S}px`;
    const items = [
      ...ticks(axisS, Math.max(LEAST_PX_PER_S, scroller.clientWidth / axisS)),
      ...call.transcript.map((line) => bar(line, endS)),
      ...takeOvers(call.events, endS),
      ...call.events.map(describe).map(marker),
    ];
    draw(
      shapes,
      items.map((item) => ({ ...item, axisS })),
      shape,
    );
    if (isLive(call)) moveTo(endS, atEnd);
    else if (wasLive) playhead.hidden = true;
    wasLive = isLive(call);
  }

  return { node: el("div", el("div.timeline", names, scroller), el("div.legend", keys)), update, moveTo };
}

function* ticks(axisS, pxPerS) {
  const stepS = TICKS_S.find((step) => step * pxPerS >= 70);
  for (let s = 0; s < axisS - 30 / pxPerS; s += stepS) yield { kind: "tick", from: s, text: clock(s) };
}

function bar({ speaker, status, starts_s, ends_s, text }, endS) {
  const to = ends_s ?? (status === "open" ? endS : starts_s);
  return { kind: `speech.${speaker}.${status}`, from: starts_s, to, title: text ?? "", text };
}

function* takeOvers(events, endS) {
  const changes = events.filter(({ type }) => type === "taken_over" || type === "handed_back");
  for (const [at, { type, at_s: from }] of changes.entries()) {
    if (type === "taken_over")
      yield { kind: "speech.operator", from, to: changes[at + 1]?.at_s ?? endS, text: "Operator" };
  }
}

function marker(event) {
  const { kind, starts_s: from, at_s: to, label: title } = event;
  if (kind === "delay") return { kind, from, to, title, text: delay(event.delay_ms) };
  return kind === "barge" ? { kind, from, title } : { kind: `event.${kind}`, from, to, title };
}
