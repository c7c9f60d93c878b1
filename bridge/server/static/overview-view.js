// How the phones did, by period and agent. Each figure leads to its calls.

import { draw, el, setText } from "./dom.js";
import { figuresOf, sum, tile } from "./figures.js";
import { filterBar } from "./filters.js";
import { ENDINGS, counted, delay, dollars, ending, refusalOf, words } from "./format.js";
import { RECORDS_OFF, stillIndexing } from "./past-calls.js";
import { rankedPlot, timePlot } from "./plots.js";
import { results, table } from "./results.js";
import { here, href } from "./route.js";
import { getStats, periodOf, selectionOf } from "./selection.js";

const USUAL_PERIOD = "7d";
const EVERY_MS = 30_000;
const DAY = { month: "short", day: "numeric" };
const TIME = { hour: "numeric", minute: "2-digit" };
// How a period is named in full, and on the axis.
const DATE_FORMATS = {
  "5 minutes": [{ ...DAY, ...TIME }, TIME],
  hour: [
    { ...DAY, ...TIME },
    { weekday: "short", hour: "numeric" },
  ],
  day: [{ ...DAY, weekday: "short" }, DAY],
  week: [{ ...DAY, year: "numeric" }, DAY],
  month: [
    { month: "long", year: "numeric" },
    { month: "short", year: "numeric" },
  ],
  year: [{ year: "numeric" }, { year: "numeric" }],
};

const endedWith = (tone) => (period) =>
  sum(Object.entries(period.end_reasons).map(([code, n]) => ((ENDINGS[code] ?? "") === tone ? n : 0)));

const TIME_PLOTS = [
  {
    title: "Calls",
    kind: "stacked",
    none: "No calls.",
    series: [
      { name: "Ended normally", tone: "agent", value: endedWith("") },
      { name: "Missed or cut short", tone: "warn", value: endedWith("warn") },
      { name: "Faults", tone: "bad", value: endedWith("bad") },
    ],
  },
  {
    title: "Reply delay",
    kind: "lines",
    none: "No replies.",
    format: delay,
    axisFormat: (ms) => `${ms / 1000} s`,
    series: [
      { name: "p50", tone: "agent", value: (period) => period.p50_ms },
      { name: "p95", tone: "tool", value: (period) => period.p95_ms },
    ],
    filters: (period) => ({ min_delay_ms: period.p95_ms }),
  },
  {
    title: "Barge-ins and false pauses",
    kind: "paired",
    none: "There were none.",
    series: [
      { name: "Barge-ins", tone: "tool", value: (period) => period.barge_ins },
      { name: "False pauses", tone: "warn", value: (period) => period.false_pauses },
    ],
    filters: (period) => ({ having: period.barge_ins ? "barge_ins" : "false_pauses" }),
  },
  {
    title: "Cost",
    kind: "stacked",
    none: "No call has a cost. It needs a price for the model.",
    format: dollars,
    axisFormat: (usd) => dollars(usd, usd % 1 ? 2 : 0),
    leastStep: 0.01,
    series: [{ name: "Cost", tone: "agent", value: (period) => period.cost_usd }],
    filters: () => ({ having: "cost" }),
  },
];

/** The periods with their names, cut to the selection, whose edges may lie within one. */
function periodsOf(stats, selection) {
  const [full, short] = DATE_FORMATS[stats.bucket].map(
    (options) => new Intl.DateTimeFormat(undefined, options),
  );
  return stats.periods.map((period) => {
    const start = new Date(period.since);
    return {
      ...period,
      name: `${stats.bucket === "week" ? "Week of " : ""}${full.format(start)}`,
      label: short.format(start),
      since: new Date(selection.since) > start ? selection.since : period.since,
      until: new Date(selection.until) < new Date(period.until) ? selection.until : period.until,
    };
  });
}

function rankingsOf(stats, query) {
  const ranking = (title, counts, none, describe) => {
    const items = Object.entries(counts).map(([key, n]) => {
      const { filters, ...look } = describe(key);
      return { ...look, n, href: href("/", query, filters) };
    });
    return { title, items, none };
  };
  const endings = ranking("How they ended", stats.end_reasons, "No calls.", (code) => {
    const { label, tone } = ending(code);
    return { label, tone: tone || "agent", filters: { end_reason: code } };
  });
  const tools = ranking("Tools that failed", stats.failed_tools, "No tool failed.", (name) => ({
    label: name,
    tone: "bad",
    filters: { failed_tool: name },
  }));
  const refusals = ranking("Why callers were turned away", stats.refusals, "Nobody was.", (why) => ({
    label: refusalOf(why),
    tone: "warn",
    filters: { refusal: why },
  }));
  const outcomes = Object.entries(stats.outcomes).map(([field, counts]) =>
    ranking(`Outcome: ${words(field).toLowerCase()}`, counts, "", (value) => {
      const label = value === "true" ? "Yes" : value === "false" ? "No" : words(value);
      return { label, tone: "tool", filters: { outcome: `${field}:${value}` } };
    }),
  );
  const noOutcomes = {
    title: "Outcomes",
    items: [],
    none: "No call has an outcome. Give an agent a review with fields.",
  };
  return [endings, tools, refusals, ...(outcomes.length ? outcomes : [noOutcomes])];
}

function agentRow({ agent, figures, query }) {
  const cell = ({ value, filters }) =>
    el("td", agent ? el("a", { href: href("/", query, { ...filters, agent }) }, value) : value);
  const name = agent
    ? el("a", { href: href("/overview", query, { agent }), title: agent }, agent)
    : "No agent";
  return el("tr", el("td", name), figures.map(cell));
}

export function overviewView(signal) {
  const filters = filterBar(signal, USUAL_PERIOD, () => frame.markStale());
  const [tiles, rankings, agents, notice] = [
    el("div.tiles.all"),
    el("div.rankings"),
    el("div.numbers"),
    el("p.notice"),
  ];
  const plots = TIME_PLOTS.map(timePlot);
  const none = el("p.card.empty", { hidden: true });
  const byAgent = el("section.card", el("h2", "By agent"), agents);
  const charts = el(
    "div.stack",
    { hidden: true },
    el(
      "div.plots",
      plots.map(({ node }) => node),
    ),
    rankings,
    byAgent,
  );

  function show(stats) {
    const { query } = here();
    const period = periodOf(query, USUAL_PERIOD);
    if (period !== "custom") query.set("period", period); // the list's usual one is another
    const asked = String(query);
    const figures = Object.values(figuresOf(stats));
    filters.learnAgents(Object.keys(stats.agents));
    draw(
      tiles,
      figures.map((figure) => ({ figure, asked })),
      ({ figure }) => tile(figure, asked),
    );
    const dropped =
      stats.refusals_dropped &&
      `${counted(stats.refusals_dropped, "more caller")} came too fast to be recorded, and were turned away.`;
    setText(notice, [stats.pending && stillIndexing(stats.pending), dropped].filter(Boolean).join(" "));
    tiles.hidden = stats.records_enabled === false;
    setText(none, tiles.hidden ? RECORDS_OFF : "No calls here. Try a longer period, or fewer filters.");
    none.hidden = stats.calls > 0;
    charts.hidden = !stats.calls;

    const periods = periodsOf(stats, selectionOf(query, USUAL_PERIOD));
    TIME_PLOTS.forEach((plot, at) => {
      const leadOf = (each) =>
        href("/", query, { period: "", since: each.since, until: each.until, ...plot.filters?.(each) });
      plots[at].update(periods.map((each) => ({ ...each, href: leadOf(each) })));
    });
    draw(rankings, rankingsOf(stats, query), rankedPlot);
    const rows = Object.entries(stats.agents)
      .toSorted(([, a], [, b]) => b.calls - a.calls)
      .map(([agent, its]) => ({ agent, figures: Object.values(figuresOf(its)), query: asked }));
    draw(agents, [rows], () =>
      table("table", ["Agent", ...figures.map(({ name }) => name)], el("tbody", rows.map(agentRow))),
    );
  }

  const ask = (query) => getStats(selectionOf(query, USUAL_PERIOD));
  const frame = results(el("div.stack", notice, tiles, none, charts), {
    ask,
    show,
    everyMs: EVERY_MS,
    signal,
  });
  return {
    node: el("div.view", el("section", el("h1", "Overview"), filters.node, frame.nodes)),
    follow() {
      filters.follow();
      frame.follow();
    },
  };
}
