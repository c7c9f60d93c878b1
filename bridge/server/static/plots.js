// Plots in which every mark is a link. Across, they are drawn in percent, so any width suits them.

import { draw, el, setText, svg } from "./dom.js";
import { percent, sum } from "./figures.js";
import { count } from "./format.js";
import { table } from "./results.js";

const TOP_PX = 8;
const BASE_PX = 148;
const HEIGHT_PX = 170;
const MOST_LABELS = 7;
const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

/** Round values for the axis, from 0 up to one that is at least `highest`. */
function levelsFor(highest, leastStep) {
  const rough = Math.max(highest / 4, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= rough);
  return Array.from({ length: Math.max(1, Math.ceil(highest / step)) + 1 }, (_, at) => at * step);
}

// Each of these draws one period's marks. `x` takes a share of its width, and `y` a value.
const MARKS = {
  stacked(values, series, { x, width, y }) {
    return values.map((value, at) => {
      const [from, to] = [y(sum(values.slice(0, at))), y(sum(values.slice(0, at + 1)))];
      const height = Math.max(from - to, 1);
      return (
        !!value &&
        svg(`rect.mark.${series[at].tone}`, { x: x(0.14), width: width(0.72), y: from - height, height })
      );
    });
  },
  paired(values, series, { x, width, y }) {
    return values.map((value, at) => {
      const height = Math.max(BASE_PX - y(value), 1);
      const box = { x: x(0.12 + 0.39 * at), width: width(0.37), y: BASE_PX - height, height };
      return !!value && svg(`rect.mark.${series[at].tone}`, box);
    });
  },
  // A period with no value breaks the line: it was not zero.
  lines(values, series, { x, y, before }) {
    return values.flatMap((value, at) => {
      if (value == null) return [];
      const { tone } = series[at];
      const from = before?.[at] != null && { x1: x(-0.5), y1: y(before[at]) };
      return [
        from && svg(`line.trace.${tone}`, { ...from, x2: x(0.5), y2: y(value) }),
        svg(`circle.mark.${tone}`, { cx: x(0.5), cy: y(value), r: 2.5 }),
      ];
    });
  },
};

/**
 * A card with values over time. Each of `series` has a `name`, a `tone` and `value(period)`.
 * `update` takes periods, which also have a `name`, a short `label` and an `href`.
 */
export function timePlot({ title, kind, series, none, format = count, axisFormat = format, leastStep = 1 }) {
  const legend = series.map(({ name, tone }) => el(`span.${tone}`, el("i.dot"), name));
  const [readout, canvas, rows] = [el("p.readout"), el("div.canvas"), el("tbody")];
  const names = ["Period", ...series.map(({ name }) => name)];
  const numbers = el("details", el("summary", "Numbers"), el("div.numbers", table("table", names, rows)));
  const head = el("div.heading", el("h2", title), series.length > 1 && el("div.legend", legend));

  function column({ name, href, values }, place) {
    const said = `${name}: ${values.map((value, at) => `${series[at].name} ${format(value)}`).join(" · ")}`;
    const area = svg("rect.area", { x: place.x(0), width: place.width(1), y: 0, height: BASE_PX });
    const link = svg("a", { href, tabindex: -1, "aria-label": said }, area);
    link.onpointerenter = link.onfocus = () => setText(readout, said);
    link.onpointerleave = link.onblur = () => setText(readout, "");
    return link;
  }

  function picture(points) {
    const highest = Math.max(
      0,
      ...points.map(({ values }) => (kind === "stacked" ? sum(values) : Math.max(...values))),
    );
    if (!highest) return el("p.empty", none);
    const levels = levelsFor(highest, leastStep);
    const y = (value) => BASE_PX - (value / levels.at(-1)) * (BASE_PX - TOP_PX);
    const width = (share) => `${(100 * share) / points.length}%`;
    const places = points.map((_, at) => ({
      x: (share) => width(at + share),
      width,
      y,
      before: points[at - 1]?.values,
    }));
    const links = points.map((point, at) => column(point, places[at]));
    const every = Math.ceil(points.length / MOST_LABELS);
    const labels = points.map(
      ({ label }, at) =>
        at % every === 0 && svg("text.when", { x: places[at].x(0.5), y: HEIGHT_PX - 4 }, label),
    );
    const node = svg(
      "svg",
      { height: HEIGHT_PX, role: "group", "aria-label": title },
      links,
      levels.map((level) => svg("line.grid", { x1: 0, x2: "100%", y1: y(level), y2: y(level) })),
      levels.map((level) => svg("text.amount", { x: -8, y: y(level) + 4 }, axisFormat(level))),
      svg("g", {}, labels),
      points.flatMap(({ values }, at) => MARKS[kind](values, series, places[at])),
    );
    // One stop for the Tab key, and the arrows from there.
    links.at(-1).tabIndex = 0;
    node.onkeydown = (event) => {
      if (!(event.key in STEPS) || event.altKey) return;
      event.preventDefault();
      links[Math.min(Math.max(links.indexOf(event.target) + STEPS[event.key], 0), links.length - 1)].focus();
    };
    node.addEventListener("focusin", ({ target }) =>
      links.forEach((link) => (link.tabIndex = link === target ? 0 : -1)),
    );
    return node;
  }

  function row({ name, href, values }) {
    return el(
      "tr",
      el("td", el("a", { href }, name)),
      values.map((value) => el("td", format(value))),
    );
  }

  function update(periods) {
    const points = periods.map((period) => {
      const { name, label, href } = period;
      return { name, label, href, values: series.map(({ value }) => value(period)) };
    });
    draw(canvas, [points], picture);
    draw(rows, points, row);
    numbers.hidden = !canvas.querySelector("svg");
  }

  return { node: el("section.card.plot-card", head, readout, canvas, numbers), update };
}

/** A card of counts, largest first. Each item has a `label`, `n`, a `tone`, and perhaps an `href`. */
export function rankedPlot({ title, items, none }) {
  const total = sum(items.map(({ n }) => n));
  const bar = ({ label, n, tone, href }) => {
    const mark = svg("rect.mark", { width: `${(100 * n) / total}%`, height: "100%" });
    const parts = [
      el("bdi", { title: label }, label),
      el("b", count(n)),
      el("span.muted", percent(n / total)),
    ];
    const track = svg("svg", { height: 6, "aria-hidden": true }, mark);
    return el(`li.${tone}`, href ? el("a", { href }, parts, track) : el("div", parts, track));
  };
  const bars = el("ul.ranked", items.toSorted((a, b) => b.n - a.n).map(bar));
  return el("section.card", el("h2", title), items.length ? bars : el("p.empty", none));
}
