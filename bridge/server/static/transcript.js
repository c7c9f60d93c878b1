// What was said and done on a call, from top to bottom.

import { draw, el } from "./dom.js";
import { clock, describe, words } from "./format.js";

const MARKS = { cut: "cut off", unplayed: "never played", open: "playing" };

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

export function drawTranscript(list, call, seek) {
  const events = call.events.filter((event) => event.type !== "reply").map(describe);
  const items = [...call.transcript, ...events].sort((a, b) => a.starts_s - b.starts_s);
  draw(list, items, (item) => (item.speaker ? spokenLine : happening)(item, seek));
}
