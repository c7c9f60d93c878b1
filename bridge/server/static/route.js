// The address says what is shown: `#/calls/ID`, or a view and its filters, such as `#/?q=refund`.

export function here() {
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  return { path: path || "/", query: new URLSearchParams(search) };
}

/** The address of `path` with `query` and some changes to it. An empty value removes a key. */
export function href(path, query, changes = {}) {
  const changed = new URLSearchParams(query);
  for (const [key, value] of Object.entries(changes)) {
    changed.delete(key);
    for (const each of [value].flat()) if (each) changed.append(key, each);
  }
  return changed.size ? `#${path}?${changed}` : `#${path}`;
}

/** Unlike a link, it changes the view before it returns. */
export function go(address, { replace = false } = {}) {
  history[replace || address === location.hash ? "replaceState" : "pushState"](null, "", address);
  dispatchEvent(new Event("hashchange"));
}

let listAddress = "#/";

/** Where "Back" on a call's page leads: the list that the operator came from, as it was. */
export const lastList = () => listAddress;
export const rememberList = () => (listAddress = location.hash || "#/");
