// Signs in, picks the view from the address, and keeps it and the health fresh.

import { get, request } from "./api.js";
import { callView } from "./call-view.js";
import { byId, draw, el, report } from "./dom.js";
import { words } from "./format.js";
import { listView } from "./list-view.js";
import { hangUp, offerAgents } from "./phone.js";

const REFRESH_MS = 1000;
const main = document.querySelector("main");
let list; // kept, so that the search and the page are still there on coming back
let view = null;

function showSignedIn(signedIn) {
  byId("sign-in").hidden = signedIn;
  byId("console").hidden = byId("sign-out").hidden = !signedIn;
  if (signedIn) return;
  view = list = null;
  main.replaceChildren();
  report("view");
  hangUp();
}

async function enter(token) {
  try {
    if (token) await request("POST", "api/session", { headers: { Authorization: `Bearer ${token}` } });
    offerAgents((await get("api/agents")).agents);
  } catch (error) {
    const isWrong = error.status === 401;
    byId("sign-in-error").textContent = isWrong ? (token ? "That is not the token." : "") : error.message;
    showSignedIn(false);
    return;
  }
  byId("sign-in-error").textContent = byId("token").value = "";
  showSignedIn(true);
  route();
}

/** The token in the link that `serve` prints. It is taken out of the address and the history. */
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) history.replaceState(null, "", "#/");
  return token;
}

function route() {
  const id = location.hash.match(/^#\/calls\/(\w+)$/)?.[1];
  view = id ? callView(id) : (list ??= listView());
  main.replaceChildren(view.node);
  scrollTo(0, 0);
  refreshView(true);
}

async function refreshView(first) {
  const asked = view;
  const problem = await view?.refresh(first).then(() => "", (error) => error.message);
  if (asked === view) report("view", problem);
}

async function refreshHealth() {
  const health = await get("health").catch(() => null);
  const tone = !health ? "bad" : health.status === "ok" ? "good" : "warn";
  const pills = [[`pill.${tone}`, !health ? "Unreachable" : tone === "good" ? "Healthy" : words(health.status)]];
  if (health) {
    const models = Object.entries(health.models);
    const down = models.filter(([, state]) => state !== "up");
    pills.push(
      ["fact", `${health.calls} of ${health.max_calls} calls`],
      ["fact", `${models.length - down.length} of ${models.length} models up`],
      ["fact", `loop lag ${health.loop_lag_ms} ms`],
      ["fact", `node ${health.node}`],
    );
    report("models", down.map(([name, state]) => `${name}: ${state}`).join("; "));
    report("records", health.records !== "ok" && `Records: ${health.records}`);
  }
  draw(byId("health"), pills, ([kind, text]) => el(`span.${kind}`, text));
}

async function keepFresh() {
  if (!document.hidden) await Promise.all([refreshHealth(), refreshView(false)]);
  setTimeout(keepFresh, REFRESH_MS);
}

addEventListener("signedout", () => showSignedIn(false));
addEventListener("hashchange", () => {
  const token = takeToken();
  if (token) enter(token);
  else if (view) route();
});
byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  enter(byId("token").value.trim());
};
byId("sign-out").onclick = () =>
  request("DELETE", "api/session").then(
    () => showSignedIn(false),
    (error) => report("view", error.message),
  );
enter(takeToken());
keepFresh();
