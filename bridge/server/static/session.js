// Who is signed in, and the agents that they can choose from.

import { act } from "./action.js";
import { get, request } from "./api.js";
import { byId, setText } from "./dom.js";
import { poll } from "./poll.js";

const EVERY_MS = 5000;
const BY_LINK = `signed in by link: ${location.pathname}`; // a key in localStorage
const NEW_LINK = "Open the new link that “callbridge serve” printed. With no config, each start makes one.";
const SIGNED_OUT = "You were signed out: in another tab, after 12 hours, or by a new token. Sign in again.";

/** `role` is admin, viewer, or null. A viewer may not read the agents' settings, and has none. */
export const session = { role: null, agents: [] };

/** A header holds bytes, and the bridge reads them as UTF-8. */
const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

function whyWrong(token) {
  const odd = token.match(/[^ -~]|^["']/u)?.[0];
  return `That is not the token.${odd ? ` It has the character ${odd}, which may have come with copying it.` : ""}`;
}

async function ask() {
  try {
    const { role } = await get("api/session");
    return { role, agents: role === "admin" ? (await get("api/agents")).agents : [] };
  } catch (error) {
    if (error.status !== 401) throw error;
    return { role: null, agents: [] };
  }
}

/** `onChange` is called with each news of the session. Returns what signs in from a link. */
export function watchSession(onChange) {
  const tell = (text) => setText(byId("sign-in-error"), text);
  let isSigningIn = false;

  function show(news) {
    if (isSigningIn) return;
    const isByLink = BY_LINK in localStorage;
    if (news.role) tell("");
    else if (session.role && !isByLink) tell(SIGNED_OUT);
    Object.assign(session, news);
    setText(byId("sign-in-hint"), isByLink ? NEW_LINK : "");
    byId("sign-in").hidden = !!session.role;
    document.body.dataset.role = session.role ?? "";
    onChange();
  }

  async function signIn(token, isByLink) {
    if (isByLink) localStorage.setItem(BY_LINK, "");
    const headers = { Authorization: `Bearer ${asHeader(token)}` };
    isSigningIn = true;
    try {
      await request("POST", "api/session", { headers }).finally(() => (isSigningIn = false));
    } catch (error) {
      if (error.status !== 401) tell(`${error.message} See that it is running, then sign in again.`);
      else tell(isByLink ? "This link is out of date." : whyWrong(token));
      return refresh();
    }
    if (!isByLink) localStorage.removeItem(BY_LINK);
    byId("token").value = "";
    await refresh();
    if (!session.role)
      tell("The token is right, but no session came of it. Allow this site's cookie, then sign in again.");
  }

  const refresh = poll({ ask, show, everyMs: EVERY_MS });
  addEventListener("unauthorized", ({ detail: path }) => session.role && path !== "api/session" && refresh());
  act(
    byId("sign-in-button"),
    () => byId("sign-in").reportValidity() && signIn(byId("token").value.trim(), false),
  );
  act(byId("sign-out"), async () => {
    await request("DELETE", "api/session");
    localStorage.removeItem(BY_LINK);
    session.role = null;
    await refresh();
  });
  return (token) => signIn(token, true);
}
