// What was said and done on a call, from top to bottom.

import { draw, el } from "./dom.js";
import { clock, describe, words } from "./format.js";

const MARKS = { cut: "cut off", unplayed: "never played", open: "playing" };
const EARLY_S = 0.05; // a player may stop just short of where it was sent

export function spokenLine(line, seek) {
  const silent = !line.text && !line.unheard_text;
  return el(
    `li.line.${line.speaker}`,
    time(line, seek),
    el("b", words(line.speaker)),
    el(
      "p",
      { dir: "auto" },
      silent ? el("span.muted", "(no transcript)") : line.text,
      !!line.unheard_text && [" ", el("del", { title: "Not heard" }, line.unheard_text)],
      line.status in MARKS && [" ", el(`span.mark.${line.status}`, MARKS[line.status])],
    ),
  );
}

function time({ starts_s }, seek) {
  if (!seek) return el("span.time", clock(starts_s));
  const properties = { title: "Play from here", onclick: () => seek(starts_s) };
  return el("button.time.plain", properties, clock(starts_s));
}

function happening(event, seek) {
  const contents = ["arguments", "output", "data"].filter((key) => event[key] != null);
  const shown = (key) => [el("h4", words(key)), el("pre", JSON.stringify(event[key], null, 2))];
  const what = contents.length
    ? el("details", el("summary", event.label), contents.flatMap(shown))
    : el("p", event.label);
  return el(`li.event.${event.kind}`, time(event, seek), el("i.dot"), what);
}

const reveal = (node) => node?.scrollIntoView({ block: "nearest" });

function isInView(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

/** It follows the newest line, or the one that plays, unless the reader has scrolled away from it. */
export function transcript() {
  const list = el("ol.transcript");
  let items = [];
  let playing = null;

  function update(call, seek) {
    const canSeek = !!seek;
    const events = call.events.filter((event) => event.type !== "reply").map(describe);
    items = [...call.transcript, ...events].sort((a, b) => a.starts_s - b.starts_s);
    const render = ({ item }) => (item.speaker ? spokenLine : happening)(item, seek);
    draw(
      list,
      items.map((item) => ({ item, canSeek })),
      render,
    );
  }

  /** Call it before the page changes, and what it returns afterwards. */
  function keepNewestInView() {
    const bottom = () => list.getBoundingClientRect().bottom;
    const [wasFollowing, bottomBefore] = [!list.lastChild || isInView(list.lastChild), bottom()];
    return () => wasFollowing && bottom() !== bottomBefore && reveal(list.lastChild);
  }

  function markPlaying(atS, mayScroll) {
    const line = list.children[items.findLastIndex((item) => item.speaker && item.starts_s <= atS + EARLY_S)];
    if (line === playing) return;
    const wasFollowing = playing && isInView(playing);
    if (playing) playing.ariaCurrent = null;
    playing = line;
    if (line) line.ariaCurrent = "true";
    if (wasFollowing && mayScroll) reveal(line);
  }

  return { node: list, update, keepNewestInView, markPlaying };
}
