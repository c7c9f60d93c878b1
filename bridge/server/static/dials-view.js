// The dial queue: what waits, what is being rung, and what came of the rest.

import { action } from "./action.js";
import { get, request } from "./api.js";
import { draw, el, offer, setText } from "./dom.js";
import { count, counted, ending, link, moment, statePill, words } from "./format.js";
import { rankedPlot } from "./plots.js";
import { pageButton, results, table } from "./results.js";
import { go, here, href } from "./route.js";
import { steadyRows } from "./steady.js";

const PAGE = 50;
const STATES = ["queued", "calling", "done"];
const COLUMNS = ["To", "List", "Agent", "Due", "Attempts", "State", el("span.unseen", "Action")];

const change = (changes) => go(href("/dials", here().query, { after: "", ...changes }));

async function ask(query) {
  const [list, state, after] = ["list", "state", "after"].map((key) => query.get(key));
  const [page, counts, { lists }] = await Promise.all([
    get("api/dials", { list, state, after, limit: PAGE }),
    get("api/dials/counts", { list }),
    get("api/dials/lists"),
  ]);
  return { ...page, counts, lists };
}

export function dialsView(signal) {
  const [list, state] = ["List", "State"].map((ariaLabel) => el("select", { ariaLabel }));
  const [tiles, endings, rows, none] = [
    el("div.tiles"),
    el("div"),
    el("tbody"),
    el("p.empty", { hidden: true }),
  ];
  const card = el("div.card.flush.rows", table("table.dials", COLUMNS, rows), none);
  const showRows = steadyRows(card, rows, row);
  const [first, next] = ["First", "Next"].map((label) => pageButton(label, (after) => change({ after })));
  const total = el("p.total");
  let shownList = null;

  const cancelList = action("button.danger", "Cancel this list", async () => {
    const name = shownList;
    if (!confirm(`Cancel every dial that still waits in “${name}”? Calls that have begun go on.`)) return;
    await request("POST", "api/dials/cancel", { query: { list: name } });
    frame.follow();
  });

  function row(dial) {
    const number = el("bdi", dial.to ?? "Not kept");
    const who = dial.calls.length ? el("a", { href: link({ id: dial.calls.at(-1) }) }, number) : number;
    const gist = !!dial.summary && el("p.gist", el("span", { dir: "auto" }, dial.summary));
    const cancel = action("button.danger", "Cancel", () =>
      request("POST", `api/dials/${dial.id}/cancel`).then(frame.follow),
    );
    cancel.style.visibility = dial.state === "queued" && !dial.isGone ? "" : "hidden"; // it keeps the row's height
    const due = dial.due_at ? moment(dial.due_at) : "–";
    const cells = [[who, gist], dial.list ?? "–", dial.agent, due, dial.attempts, statePill(dial), cancel];
    return el(
      `tr.${dial.isGone ? "gone" : ""}`,
      cells.map((cell) => el("td", cell)),
    );
  }

  function show({ dials, next: cursor, counts, lists }, isNew) {
    const { query } = here();
    if (!dials.length && query.has("after"))
      return go(href("/dials", query, { after: "" }), { replace: true });
    shownList = query.get("list");
    const names = new Set([...lists.map(({ name }) => name), shownList].filter(Boolean));
    offer(list, [["", "All lists"], ...[...names].map((name) => [name, name])], shownList ?? "");
    offer(state, [["", "Any state"], ...STATES.map((each) => [each, words(each)])], query.get("state") ?? "");
    const leadTo = (each) => href("/dials", query, { state: each, after: "" });
    draw(
      tiles,
      STATES.map((each) => [words(each), count(counts[each]), leadTo(each)]),
      ([name, n, href]) => el("a.tile", { href }, el("span.name", name), el("b", n)),
    );
    const items = Object.entries(counts.end_reasons).map(([code, n]) => ({ ...ending(code), n }));
    draw(endings, items.length ? [{ title: "How they ended", items }] : [], rankedPlot);
    showRows(dials, isNew);
    setText(
      none,
      query.size
        ? "No dial matches."
        : "No dials yet. Queue some with “callbridge dial”, or through the API.",
    );
    none.hidden = rows.children.length > 0;
    setText(
      total,
      counted(counts[query.get("state")] ?? counts.queued + counts.calling + counts.done, "dial"),
    );
    cancelList.hidden = !(shownList && counts.queued);
    first.leadTo(query.has("after") ? "" : null);
    next.leadTo(cursor);
  }

  list.onchange = () => change({ list: list.value });
  state.onchange = () => change({ state: state.value });
  cancelList.hidden = true;
  const content = el(
    "div.stack",
    tiles,
    el("div.paging", total, cancelList, first.node, next.node),
    card,
    endings,
  );
  const frame = results(content, { ask, show, everyMs: 2000, signal });
  const node = el(
    "div.view",
    el("section", el("h1", "Dial queue"), el("div.filters", list, state), frame.nodes),
  );
  return { node, follow: frame.follow };
}
