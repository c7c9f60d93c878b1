// Live calls with their latest words, and past calls with search and paging.

import { address, callPath, get } from "./api.js";
import { hangUpButton } from "./call-view.js";
import { draw, el, report } from "./dom.js";
import { clock, cost, delay, lengthS, link, outcome, party, started } from "./format.js";
import { spokenLine } from "./transcript.js";

const PAGE = 20;
const MOST_LIVE = 100;
const FOLLOWED = 4; // each costs a request a second; the others' words are a click away
const LATEST_LINES = 3;
const TYPING_MS = 200;
const COLUMNS = ["Who", "Started", "Agent", "Length", "Delay", "Cost", "Outcome"];

function liveCalls() {
  const [count, cards] = [el("span.count"), el("div.live-calls")];
  const none = el("p.card.empty", { hidden: true }, "No call is live.");

  function card(call) {
    const title = el("a", { href: link(call) }, el("bdi", party(call)));
    const about = el("p.muted", `${call.agent} · `, el("span.length"));
    const head = el("div.heading", el("div", el("h3", title, outcome(call)), about), hangUpButton(call.id));
    return el("article.card", head, el("ol.transcript"));
  }

  async function refresh() {
    const { calls, next } = await get("api/calls", { state: "live", limit: MOST_LIVE });
    const followed = calls.slice(0, FOLLOWED).map(({ id }) => get(callPath(id)));
    const records = await Promise.allSettled(followed);
    count.textContent = calls.length ? `${calls.length}${next ? "+" : ""}` : "";
    none.hidden = calls.length > 0;
    const lasting = calls.map(({ id, state, agent, direction, from, to }) => (
      { id, state, agent, direction, from, to }
    ));
    draw(cards, lasting, card);
    calls.forEach((call, at) => {
      const lines = records[at]?.value?.transcript.slice(-LATEST_LINES) ?? [];
      cards.children[at].querySelector(".length").textContent = clock(lengthS(call));
      draw(cards.children[at].querySelector("ol"), lines, (line) => spokenLine(line));
    });
  }

  return { node: el("section", el("h2", "Live", count), none, cards), refresh };
}

function pastRow(call) {
  const arrow = el("span.way", { title: call.direction }, call.direction === "outbound" ? "↗" : "↙");
  const who = el("a", { href: link(call) }, arrow, el("bdi", party(call)));
  const figures = [clock(call.duration_s), delay(call.mean_delay_ms), cost(call)];
  const cells = [who, started(call), call.agent, ...figures, outcome(call)];
  return el("tr", { onclick: () => (location.hash = link(call)) }, cells.map((x) => el("td", x)));
}

function pastCalls() {
  const placeholder = "Search words or numbers";
  const search = el("input", { type: "search", placeholder, ariaLabel: placeholder, maxLength: 200 });
  const download = el("a.button", "Export CSV");
  const [rows, none] = [el("tbody"), el("p.empty", { hidden: true })];
  const [newer, older] = ["Newer", "Older"].map((name) => el("button", { disabled: true }, name));
  let cursors = []; // one for each page that has been turned
  let next, typing;
  let latest = 0;

  async function refresh() {
    const [asked, query] = [++latest, { state: "past", q: search.value.trim() }];
    const page = await get("api/calls", { ...query, limit: PAGE, before: cursors.at(-1) });
    if (asked !== latest) return;
    next = page.next;
    draw(rows, page.calls, pastRow);
    none.hidden = page.calls.length > 0;
    none.textContent = query.q ? "No call matches." : "No calls yet. Try the phone.";
    [newer.disabled, older.disabled] = [!cursors.length, !next];
    download.href = address("api/export", query);
  }

  function turnTo(pages) {
    cursors = pages;
    newer.disabled = older.disabled = true;
    refresh().catch((error) => report("view", error.message));
  }
  newer.onclick = () => turnTo(cursors.slice(0, -1));
  older.onclick = () => turnTo([...cursors, next]);
  search.oninput = () => {
    clearTimeout(typing);
    cursors = [];
    typing = setTimeout(turnTo, TYPING_MS, []);
  };

  const table = el("table", el("thead", el("tr", COLUMNS.map((name) => el("th", name)))), rows);
  const node = el(
    "section",
    el("div.toolbar", el("h2", "Past calls"), search, download),
    el("div.card.flush", table, none),
    el("div.paging", newer, older),
  );
  // A search is dearer than a page, so it is not repeated every second.
  return { node, refresh: (first) => (first || !search.value) && refresh() };
}

export function listView() {
  const parts = [liveCalls(), pastCalls()];
  return {
    node: el("div.view", parts.map((part) => part.node)),
    refresh: (first) => Promise.all(parts.map((part) => part.refresh(first))),
  };
}
