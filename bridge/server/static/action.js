// The one way to do something: a button acts once for one intent, and shows its failure.

import { el } from "./dom.js";
import { report } from "./problems.js";

const REST_MS = 600; // longer than a double click, or than it takes to stop one's hand
const FAILURE_SHOWN_MS = 10_000;
const rests = new WeakMap();
let failureTimer;

/** Make a button ignore presses for a moment, because it has just acted, moved or changed. */
export function rest(button) {
  clearTimeout(rests.get(button));
  button.ariaDisabled = "true"; // `disabled` would drop the focus
  const wake = () => (button.ariaDisabled = button.ariaBusy);
  rests.set(button, setTimeout(wake, REST_MS));
}

export function relabel(button, label) {
  if (button.textContent === label) return;
  button.textContent = label;
  rest(button);
}

export function act(button, work) {
  button.classList.add("action");
  // A key that is held down repeats its click.
  button.onkeydown = (event) => !(event.repeat && event.key === "Enter");
  button.onclick = async (event) => {
    event.preventDefault();
    // The second click of a double one may land on a button that the first has brought up.
    if (button.ariaDisabled || event.detail > 1) return;
    button.ariaDisabled = button.ariaBusy = "true";
    clearTimeout(failureTimer);
    report("action");
    const label = button.textContent;
    try {
      await work();
    } catch (error) {
      report("action", `${label} failed. ${error.message}`);
      failureTimer = setTimeout(report, FAILURE_SHOWN_MS, "action");
    }
    button.ariaBusy = null;
    rest(button);
  };
  return button;
}

export const action = (selector, label, work) => act(el(selector, label), work);
