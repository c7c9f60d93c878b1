// Shows the view that the address names, to whoever is signed in.

import { callView } from "./call-view.js";
import { dialsView } from "./dials-view.js";
import { byId, el, publishHeight } from "./dom.js";
import { watchHealth } from "./health.js";
import { listView } from "./list-view.js";
import { overviewView } from "./overview-view.js";
import { hangUp, offerAgents } from "./phone.js";
import { here, rememberList } from "./route.js";
import { session, watchSession } from "./session.js";

// A view is made from a signal, which aborts when it is left. Its `follow` is told of a new query.
const VIEWS = { "/": listView, "/overview": overviewView, "/dials": dialsView };
const main = document.querySelector("main");
let current = null;

const noView = () => ({ node: el("p.card.empty", "There is no such page.") });

function route() {
  const { path } = here();
  const id = path.match(/^\/calls\/([\w-]+)$/)?.[1];
  if (!id) rememberList();
  if (current?.path === path && current.role === session.role) return current.view.follow?.();
  current?.leaving.abort();
  current = null;
  if (!session.role) return main.replaceChildren();
  const leaving = new AbortController();
  const view = (id ? callView : (VIEWS[path] ?? noView))(leaving.signal, id);
  current = { path, role: session.role, leaving, view };
  const hadFocus = main.contains(document.activeElement);
  main.replaceChildren(view.node);
  if (hadFocus) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${id ? "/" : path}` ? "page" : null;
  }
}

function onSession() {
  offerAgents(session.agents);
  if (session.role === (current?.role ?? null)) return;
  if (session.role !== "admin") hangUp();
  route();
}

/** The token in the link that `serve` prints. It is taken out of the address and the history. */
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  history.replaceState(null, "", "#/");
  signInByLink(token);
}

const signInByLink = watchSession(onSession);
addEventListener("hashchange", () => {
  takeToken();
  route();
});
takeToken();
watchHealth();
publishHeight(byId("dock"), "--dock");
