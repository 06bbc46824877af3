// Calls the admin API. The token lives in this tab's session storage and travels only in a header.

import { address } from "./format.js";

const BASE = new URL("../retry/", import.meta.url);
const TOKEN = "fanline.token";
const NO_ANSWER = "The server does not answer. Check that `fanline serve` is running.";

/** Fires "refused" when the server wants a token, or another one. */
export const access = new EventTarget();
export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

export class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

async function send(method, path, { query, body, signal, headers = {} } = {}) {
  // A header holds bytes, and the server compares UTF-8.
  const bytes = new TextEncoder().encode(sessionStorage.getItem(TOKEN) ?? "");
  if (bytes.length) headers.Authorization = `Bearer ${String.fromCharCode(...bytes)}`;
  if (body !== undefined) headers["Content-Type"] = "application/json";
  const response = await reaching(
    fetch(new URL(address(path, query), BASE), { method, headers, signal, body }),
  );
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  if (response.status === 401) access.dispatchEvent(new Event("refused"));
  const fromProxy = [502, 503, 504].includes(response.status);
  const unexplained = fromProxy ? NO_ANSWER : `The server answered ${response.status}.`;
  throw new ApiError(response.status, problem.detail ?? unexplained);
}

export async function call(method, path, options) {
  return reaching((await send(method, path, options)).json());
}

export const get = (path, query, signal) => call("GET", path, { query, signal });

/** Resolves to a long operation's result. Aborting its signal stops the operation too. */
export async function follow(method, path, options, onProgress) {
  const headers = { Accept: "application/x-ndjson" };
  const response = await send(method, path, { ...options, headers });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reaching(reader.read());
    if (done) throw new ApiError(0, "The connection ended early. The rest was left as it is.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const { progress, result, error } of lines.map((line) => JSON.parse(line))) {
      if (error) throw new ApiError(0, error);
      if (result) return result;
      onProgress(progress);
    }
  }
}

/** Downloads a file. A plain link could not carry the token. */
export async function save(path, query, name) {
  const file = await reaching((await send("GET", path, { query })).blob());
  const link = Object.assign(document.createElement("a"), {
    href: URL.createObjectURL(file),
    download: name,
  });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

async function reaching(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error.name === "AbortError" ? error : new ApiError(0, NO_ANSWER);
  }
}
