// HTTP helpers. A failure throws an Error with a message for the user and a `status`, which is 0 for no
// response.
export const NETWORK_ERROR_MESSAGE =
  "mcan does not answer. Start it again with the same command, and this page goes on where it was.";
const DEFAULT_TIMEOUT_MS = 120_000; // A user's model may take a minute to compile.

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function throwNetworkError() {
  throw Object.assign(new Error(NETWORK_ERROR_MESSAGE), { status: 0 });
}

// It has no timeout, since an upload's duration depends on its size.
export async function sendRequest(path, options) {
  const response = await fetch(path, options).catch(throwNetworkError);
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: "mcan has failed. Its window says why." }));
  throw Object.assign(new Error(detail), { status: response.status });
}

async function requestJson(path, { timeoutMs = DEFAULT_TIMEOUT_MS, ...options }) {
  const response = await sendRequest(path, { ...options, signal: AbortSignal.timeout(timeoutMs) });
  return response.json().catch(throwNetworkError);
}

export const getJson = (path, { timeoutMs } = {}) => requestJson(path, { timeoutMs });

export function postJson(path, body = {}, { timeoutMs } = {}) {
  const headers = { "Content-Type": "application/json" };
  return requestJson(path, { method: "POST", headers, body: JSON.stringify(body), timeoutMs });
}
