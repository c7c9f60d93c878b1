// The calls that are live, oldest first, so that a new one moves no other.

import { callPath, get, request } from "./api.js";
import { hangUpButton } from "./call-controls.js";
import { draw, el, setText } from "./dom.js";
import { clock, count, isLive, lengthS, link, party, statePill } from "./format.js";
import { poll } from "./poll.js";
import { steadyRows } from "./steady.js";
import { spokenLine } from "./transcript.js";

const MOST_SHOWN = 500;
const FOLLOWED = 4; // each costs a request a second; the others' words are a click away
const LATEST_LINES = 2;
const WORDS_DEADLINE_MS = 2000; // the list must not wait for one call's frozen process

export function liveCalls(signal) {
  const [total, rows] = [el("span.count"), el("div")];
  const none = el("p.empty", "\u00a0");
  const frame = el("div", rows);
  const scroller = el("div.card.flush.live-calls", none, frame);
  const showRows = steadyRows(frame, rows, row, { lasting });
  let shown = [];
  let isCutShort = false;
  let keeping;

  function lasting({ id, state, agent, direction, from, to, isGone }) {
    const goneState = isCutShort ? "not_listed" : "ended"; // newer calls may have pushed it out
    return { id, state: isGone ? goneState : state, agent, direction, from, to };
  }

  function row(call) {
    const who = el("a", { href: link(call), title: party(call) }, el("bdi", party(call)));
    const about = el("p.muted", el("span.length"), ` · ${call.agent}`);
    const hangUp = hangUpButton(call.id, () => refresh());
    hangUp.disabled = !isLive(call);
    return el("article", el("div", el("h3", who, statePill(call)), about), el("ol.transcript"), hangUp);
  }

  async function ask() {
    const page = await get("api/calls", { state: "live", limit: MOST_SHOWN });
    const calls = page.calls.toReversed();
    const firstInView = Math.round((scroller.scrollTop / scroller.scrollHeight) * shown.length) || 0;
    await Promise.allSettled(
      calls.slice(firstInView, firstInView + FOLLOWED).map(async (call) => {
        const record = await request("GET", callPath(call.id), { deadlineMs: WORDS_DEADLINE_MS });
        call.lines = record.transcript.slice(-LATEST_LINES);
      }),
    );
    return { calls, total: page.total };
  }

  function show(answer) {
    isCutShort = answer.total > answer.calls.length;
    shown = showRows(answer.calls);
    const part = isCutShort ? `the newest ${answer.calls.length} of ` : "";
    setText(total, answer.total ? `${part}${count(answer.total)}` : "");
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
