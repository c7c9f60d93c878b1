// Rows that follow the bridge, yet never move under the pointer or the keyboard's focus.

import { rest } from "./action.js";
import { draw } from "./dom.js";

/**
 * Shows items, each with an `id`, as the children of `parent`, which lies in `frame`.
 *
 * The row in use and those above it stay where they are. One that has left the list stays too,
 * with `isGone`, and a new one that belongs among them waits. The buttons of a row that does
 * move rest for a moment, since a finger gives no warning. `render` makes a row from
 * `lasting(item)`, again only when that changes. `holdMs` is how long an idle user holds a row.
 */
export function steadyRows(frame, parent, render, { lasting = (item) => item, holdMs = Infinity } = {}) {
  let shown = [];
  let usedAt = performance.now();
  frame.onpointermove = frame.onkeyup = () => (usedAt = performance.now());

  function heldCount() {
    if (performance.now() - usedAt > holdMs) return 0;
    return [...parent.children].findLastIndex((row) => row.matches(":hover, :has(:focus-visible)")) + 1;
  }

  /** Returns the items as they are now shown. Pass `isNewList` when the user asked for others. */
  return function show(items, isNewList = false) {
    const fresh = new Map(items.map((item) => [item.id, item]));
    const held = shown.slice(0, isNewList ? 0 : heldCount());
    const heldIds = new Set(held.map(({ id }) => id));
    const before = shown;
    shown = [
      ...held.map((item) => fresh.get(item.id) ?? { ...item, isGone: true }),
      ...items.slice(items.findLastIndex(({ id }) => heldIds.has(id)) + 1),
    ];
    // A list that got shorter while scrolled to its end would slide down.
    frame.style.minHeight = held.length ? `${frame.offsetHeight}px` : "";
    draw(parent, shown.map(lasting), render);
    shown.forEach(({ id }, at) => {
      if (before[at]?.id !== id) parent.children[at].querySelectorAll(".action").forEach(rest);
    });
    return shown;
  };
}
