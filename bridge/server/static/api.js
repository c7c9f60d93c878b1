// The same /api that scripts use, with the session cookie in place of the token.

const TRUSTED_SKEW_MS = 2000; // the Date header only tells seconds
let skewMs = 0;

/** The time by the bridge's clock. */
export const now = () => Date.now() + skewMs;

export function address(path, query = {}) {
  const url = new URL(path, location.href);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return url;
}

export async function request(method, path, { query, headers } = {}) {
  const options = { method, headers, signal: AbortSignal.timeout(method === "GET" ? 15e3 : 120e3) };
  const response = await fetch(address(path, query), options).catch(() => {
    throw new Error("The bridge does not answer.");
  });
  const skew = Date.parse(response.headers.get("Date")) - Date.now();
  skewMs = Math.abs(skew) > TRUSTED_SKEW_MS ? skew : 0;
  if (response.status === 401) dispatchEvent(new Event("signedout"));
  const body = await response.json().catch(() => null);
  if (response.ok) return body;
  const error = new Error(body?.error ?? `The bridge answered HTTP ${response.status}.`);
  throw Object.assign(error, { status: response.status });
}

export const get = (path, query) => request("GET", path, { query });
export const callPath = (id) => `api/calls/${encodeURIComponent(id)}`;
