// The first page: today's figures, the live calls, and the past ones.

import { rest } from "./action.js";
import { draw, el } from "./dom.js";
import { figuresOf, tile } from "./figures.js";
import { liveCalls } from "./live-calls.js";
import { HOLD_MS, pastCalls } from "./past-calls.js";
import { poll } from "./poll.js";
import { href } from "./route.js";
import { getStats, selectionOf } from "./selection.js";

const TODAY = new URLSearchParams({ period: "today" });
const EVERY_MS = 10_000;

export function listView(signal) {
  const [live, past] = [liveCalls(signal), pastCalls(signal, showPast)];
  const tiles = el("div.tiles.brief");
  const more = el("a.more", { href: href("/overview", TODAY) }, "Plots and more");
  const today = el("section", el("div.heading", el("h2", "Today"), more), tiles);

  function showPast() {
    past.node.scrollIntoView();
    live.node.querySelectorAll(".action").forEach(rest); // one may have come under the pointer
  }

  function show(stats) {
    const { calls, refused, messages, p95, cost } = figuresOf(stats);
    draw(tiles, [calls, refused, messages, p95, cost], (figure) => tile(figure, TODAY));
    today.hidden = stats.records_enabled === false;
    past.learnAgents(Object.keys(stats.agents));
  }

  poll({ ask: () => getStats(selectionOf(TODAY)), show, everyMs: EVERY_MS, signal });
  past.node.onpointermove = () => live.keepHeight(HOLD_MS);
  return { node: el("div.view", today, live.node, past.node), follow: past.follow };
}
