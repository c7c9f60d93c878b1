// The same /api that scripts use, with the session cookie in place of the token.

export const NO_ANSWER = "The bridge does not answer.";
const TRUSTED_SKEW_MS = 2000; // the Date header only tells seconds
const READ_MS = 15_000;
const WRITE_MS = 120_000;
let skewMs = 0;

/** The time by the bridge's clock. */
export const now = () => Date.now() + skewMs;

/** `status` is 0 if no answer came. */
class ApiError extends Error {
  constructor(status, body) {
    const unexplained = status ? `The bridge answered HTTP ${status}.` : NO_ANSWER;
    super(body?.error ?? unexplained);
    Object.assign(this, { status, body, mayPass: !status || status >= 500 });
  }
}

export function address(path, query = {}) {
  const url = new URL(path, location.href);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return url;
}

export async function request(method, path, { query, headers, json, deadlineMs } = {}) {
  const signal = AbortSignal.timeout(deadlineMs ?? (method === "GET" ? READ_MS : WRITE_MS));
  let response, body;
  try {
    response = await fetch(address(path, query), { method, headers, signal, body: JSON.stringify(json) });
    const text = await response.text();
    if (text && response.headers.get("Content-Type")?.includes("json")) body = JSON.parse(text);
  } catch {
    throw new ApiError(0);
  }
  const skew = Date.parse(response.headers.get("Date")) - Date.now();
  skewMs = Math.abs(skew) > TRUSTED_SKEW_MS ? skew : 0;
  if (response.ok) return body;
  if (response.status === 401) dispatchEvent(new CustomEvent("unauthorized", { detail: path }));
  throw new ApiError(response.status, body);
}

export const get = (path, query) => request("GET", path, { query });
export const post = (path, json) => request("POST", path, { json });
export const callPath = (id) => `api/calls/${encodeURIComponent(id)}`;

/** For `catch`: what is gone is no failure. */
export function unlessGone(error) {
  if (error.status !== 404) throw error;
  return null;
}
