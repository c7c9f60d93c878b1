// What is wrong right now. It floats over the page, so it is always in view and moves nothing.

import { byId, draw, el } from "./dom.js";

const problems = new Map();

/** Show what is wrong with one thing, or with no text, take it away. */
export function report(subject, text) {
  if (text) problems.set(subject, text);
  else problems.delete(subject);
  draw(byId("problems"), new Set(problems.values()), (problem) => el("p", problem));
}
