// The calls that are over, with filters, paging and export.

import { action } from "./action.js";
import { address, get } from "./api.js";
import { el, setText } from "./dom.js";
import { filterBar } from "./filters.js";
import {
  clock,
  cost,
  count,
  counted,
  delay,
  link,
  moment,
  party,
  refusalOf,
  statePill,
  words,
} from "./format.js";
import { pageButton, results, table } from "./results.js";
import { go, here, href } from "./route.js";
import { selectionOf } from "./selection.js";
import { steadyRows } from "./steady.js";

const PAGE = 20;
export const HOLD_MS = 3000; // a row only opens a call, so a resting pointer need not hold back the news
const LOWEST_SHARE = 0.8; // of the window's height, at which a list may begin
const COLUMNS = ["Who", "Started", "Agent", "Length", "Delay", "Cost", "Ending"];

export const RECORDS_OFF =
  "Records are off, so no call is kept. Remove enabled = false from [records] to keep them.";
export const stillIndexing = (n) =>
  `${counted(n, "call")} ${n === 1 ? "is" : "are"} still being indexed, so this may be incomplete.`;

/** The one line that says most about a call. */
function gist({ match, messages, summary, end_reason, end_detail }) {
  const line = (label, text) => el("p.gist", !!label && el("b", label), el("span", { dir: "auto" }, text));
  if (match) {
    const parts = [el("span.before", match.before), el("mark", match.text), el("span.after", match.after)];
    return el("p.gist", el("b", words(match.in)), el("span.excerpt", { dir: "auto" }, parts));
  }
  if (messages.length) return line("Message", messages[0].message || "Recorded");
  if (end_reason === "refused") return line("", refusalOf(end_detail));
  return summary ? line("", summary) : null;
}

function row(call) {
  const arrow = el("span.way", { title: call.direction }, call.direction === "outbound" ? "↗" : "↙");
  const who = el("a", { href: link(call) }, arrow, el("bdi", party(call)));
  const figures = [clock(call.duration_s), delay(call.mean_delay_ms), cost(call)];
  const cells = [[who, gist(call)], moment(call.started_at), call.agent, ...figures, statePill(call)];
  return el(
    `tr.${call.isGone ? "gone" : ""}`,
    cells.map((cell) => el("td", cell)),
  );
}

/** `reveal` is called when calls that were asked for lie too far down to be seen. */
export function pastCalls(signal, reveal) {
  const filters = filterBar(signal, "all", () => frame.markStale());
  const [rows, none, total, pending] = [
    el("tbody"),
    el("p.empty", { hidden: true }),
    el("p.total"),
    el("p.muted"),
  ];
  const card = el("div.card.flush.rows", table("table.calls", COLUMNS, rows), none);
  const showRows = steadyRows(card, rows, row, { holdMs: HOLD_MS });
  const turn = (before, options) => go(href("/", here().query, { before }), options);
  const [newer, older] = ["Newer", "Older"].map((label) => pageButton(label, turn));
  const overview = el("a.button", "Plot these");

  const download = action("button", "Export CSV", async () => {
    filters.applyTyping();
    const selection = selectionOf(here().query, "all");
    await get("api/calls", { ...selection, limit: 1 }); // a download that fails tells the page nothing
    el("a", { href: address("api/export", selection), download: "" }).click();
  });

  function show(page, isNew) {
    const { query } = here();
    if (!page.calls.length && query.has("before")) return turn(page.previous, { replace: true });
    showRows(page.calls, isNew);
    filters.learnAgents(page.calls.map(({ agent }) => agent));
    const isFiltered = Object.values(selectionOf(query, "all")).filter(Boolean).length > 1;
    const lack = isFiltered ? "No call matches." : "No calls yet.";
    setText(none, page.records_enabled === false ? RECORDS_OFF : lack);
    none.hidden = rows.children.length > 0;
    const part =
      page.total > page.calls.length &&
      `${count(page.offset + 1)}–${count(page.offset + page.calls.length)} of `;
    setText(total, `${part || ""}${counted(page.total, "call")}`);
    setText(pending, page.pending ? stillIndexing(page.pending) : "");
    if (isNew && query.size && paging.getBoundingClientRect().top > innerHeight * LOWEST_SHARE) reveal();
    newer.leadTo(page.previous);
    older.leadTo(page.next);
    overview.href = href("/overview", query, { before: "", period: query.get("period") ?? "all" });
  }

  const ask = (query) =>
    get("api/calls", { ...selectionOf(query, "all"), limit: PAGE, before: query.get("before") });
  // Above the rows, so that the buttons stay put when the next page is shorter.
  const paging = el("div.paging", total, pending, newer.node, older.node);
  const frame = results(el("div.stack", paging, card), { ask, show, everyMs: 1000, signal });
  return {
    node: el(
      "section",
      el("div.heading", el("h2", "Past calls"), overview, download),
      filters.node,
      frame.nodes,
    ),
    learnAgents: filters.learnAgents,
    follow() {
      filters.follow();
      frame.follow();
    },
  };
}
