// A call's recording, or why it cannot be played.

import { action } from "./action.js";
import { address, callPath } from "./api.js";
import { el } from "./dom.js";

const MOST_STEP_S = 2; // a longer one is a seek

/** `onMove` gets the position, and whether playing has brought it there. */
export function player(id, onMove) {
  const audio = el("audio", { controls: true, preload: "metadata" });
  const why = el("span", "The recording cannot be loaded. It may be deleted, or on another node's disk.");
  const failure = el("p.bad.failure", { hidden: true }, why, action("button", "Try again", load));
  const node = el("div.player", { hidden: true }, audio, failure);
  let lastS = 0;

  function load() {
    node.hidden = audio.hidden = false;
    failure.hidden = true;
    audio.src = address(`${callPath(id)}/recording`);
  }

  audio.onerror = () => {
    audio.hidden = true;
    failure.hidden = false;
  };
  audio.ontimeupdate = () => {
    const atS = audio.currentTime;
    onMove(atS, !audio.paused && Math.abs(atS - lastS) < MOST_STEP_S);
    lastS = atS;
  };

  function playFrom(atS) {
    if (node.hidden || audio.hidden) return;
    audio.currentTime = atS;
    audio.play().catch(() => {}); // `onerror` tells of it
  }

  // Once offered, it stays: the next answer may come from a node that lacks the file.
  return { node, playFrom, offer: () => node.hidden && load() };
}
