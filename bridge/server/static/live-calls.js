// The calls that are live, oldest first, so that a new one moves no other.

import { callPath, get } from "./api.js";
import { hangUpButton } from "./call-controls.js";
import { draw, el, setText } from "./dom.js";
import { clock, count, lengthS, link, party, statePill } from "./format.js";
import { poll } from "./poll.js";
import { steadyRows } from "./steady.js";
import { spokenLine } from "./transcript.js";

const MOST_SHOWN = 500;
const FOLLOWED = 4; // each costs a request a second; the others' words are a click away
const LATEST_LINES = 2;

const lasting = ({ id, state, agent, direction, from, to, isGone }) => ({
  id,
  state: isGone ? "ended" : state,
  agent,
  direction,
  from,
  to,
});

export function liveCalls(signal) {
  const [total, rows] = [el("span.count"), el("div")];
  const none = el("p.empty", "\u00a0");
  const frame = el("div", rows);
  const scroller = el("div.card.flush.live-calls", none, frame);
  const showRows = steadyRows(frame, rows, row, { lasting });
  let shown = [];
  let keeping;

  function row(call) {
    const who = el("a", { href: link(call), title: party(call) }, el("bdi", party(call)));
    const about = el("p.muted", el("span.length"), ` · ${call.agent}`);
    const hangUp = hangUpButton(call.id, () => refresh());
    hangUp.disabled = call.state === "ended";
    return el("article", el("div", el("h3", who, statePill(call)), about), el("ol.transcript"), hangUp);
  }

  async function ask() {
    const page = await get("api/calls", { state: "live", limit: MOST_SHOWN });
    const calls = page.calls.toReversed();
    const firstInView = Math.round((scroller.scrollTop / scroller.scrollHeight) * shown.length) || 0;
    await Promise.allSettled(
      calls.slice(firstInView, firstInView + FOLLOWED).map(async (call) => {
        call.lines = (await get(callPath(call.id))).transcript.slice(-LATEST_LINES);
      }),
    );
    return { calls, total: page.total ?? calls.length };
  }

  function show(answer) {
    shown = showRows(answer.calls);
    setText(total, answer.total ? count(answer.total) : "");
    setText(none, "No call is live.");
    none.hidden = shown.length > 0;
    shown.forEach((call, at) => {
      const node = rows.children[at];
      setText(node.querySelector(".length"), call.isGone ? "–" : clock(lengthS(call)));
      draw(node.querySelector("ol"), call.lines ?? [], (line) => spokenLine(line));
    });
  }

  /** For that long the list scrolls instead of growing, so that what lies below stays put. */
  function keepHeight(forMs) {
    clearTimeout(keeping);
    scroller.style.height ||= `${scroller.offsetHeight}px`;
    keeping = setTimeout(() => (scroller.style.height = ""), forMs);
  }

  const refresh = poll({ ask, show, everyMs: 1000, signal });
  return { node: el("section", el("h2", "Live", total), scroller), keepHeight };
}
