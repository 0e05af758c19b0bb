// The public HTTP API, called with the reader's key. Paths are relative to the page.

import { changed } from "./address.js";
import { h } from "./dom.js";

const KEY = `batchmill key ${location.pathname}`;

export class ApiError extends Error {
  /** `status` is 0 if no reply came. */
  constructor(status, message) {
    super(message);
    this.status = status;
  }

  get mayPass() {
    return [0, 408, 429].includes(this.status) || this.status >= 500;
  }
}

export const storedKey = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export function storeKey(key, isLasting = false) {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
  if (key) (isLasting ? localStorage : sessionStorage).setItem(KEY, key);
}

/** Keeps every digit of a 64-bit id or seed, which a JavaScript number would round. */
export function parseJson(text) {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context) => {
    const isRounded = !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source);
    return isRounded ? JSON.rawJSON(context.source) : value;
  });
}

const unreachable = () => new ApiError(0, "The service did not answer. Is it still running?");
const authorization = (key = storedKey()) => (key ? { authorization: `Bearer ${key}` } : {});

function refusal(status, text, isTrial = false) {
  if (status === 401 && !isTrial) dispatchEvent(new Event("signedout"));
  try {
    return new ApiError(status, JSON.parse(text).error.message);
  } catch {
    // Ray Serve answers so while the service starts or stops. Only the API can say what is gone.
    if (status === 404) return unreachable();
    return new ApiError(status, `The service, or a proxy before it, answered with ${status}.`);
  }
}

async function reaching(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error.name === "AbortError" ? error : unreachable();
  }
}

function addressOf(path, query = {}) {
  const search = String(changed("", query));
  return `v1${path}${search && `?${search}`}`;
}

/** A `key` is tried in place of the stored one. */
async function send(method, path, { query, body, signal, key, headers: more } = {}) {
  const type = body ? { "content-type": "application/json" } : {};
  const headers = { ...authorization(key), ...type, ...more };
  const options = { method, headers, signal, cache: "no-store", body: JSON.stringify(body) };
  const reply = await reaching(fetch(addressOf(path, query), options));
  if (!reply.ok) throw refusal(reply.status, await reaching(reply.text()), key !== undefined);
  return reply;
}

const call = async (...request) => parseJson(await reaching((await send(...request)).text()));

export const get = (path, query, signal) => call("GET", path, { query, signal });
export const post = (path, body = {}, signal) => call("POST", path, { body, signal });
export const remove = (path, query) => call("DELETE", path, { query });
export const tryKey = (key) => call("GET", "/me", { key });

/** Of several calls with the same `id`, only one takes effect. */
export const postOnce = (path, body, id) =>
  call("POST", path, { body, headers: { "idempotency-key": id } });

/** `crypto.randomUUID` is missing on plain HTTP. */
export const newId = () =>
  `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;

/**
 * Has the browser fetch a file itself, so that it goes straight to disk. A link cannot carry a
 * header, and an address is logged, so the key goes in a form. Only a refusal loads in its frame.
 */
export function save(path, query, onRefused) {
  const [name, key, address] = [newId(), storedKey(), addressOf(path, query)];
  const frame = document.body.appendChild(h("iframe", { name, hidden: true }));
  frame.onload = () => {
    const page = frame.contentDocument;
    if (page?.URL === "about:blank") return;
    const status = page && frame.contentWindow.performance.getEntries()[0].responseStatus;
    onRefused(page ? refusal(status, page.querySelector("pre")?.textContent) : unreachable());
    frame.remove();
  };
  if (!key) return frame.contentWindow.location.replace(address);
  const form = h("form", { method: "post", action: address, target: name, hidden: true });
  form.append(h("input", { type: "hidden", name: "key", value: key }));
  document.body.appendChild(form).submit();
  form.remove();
}

/** The events of a streamed answer. */
export async function* stream(path, body, signal) {
  const reply = await send("POST", path, { body, signal });
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reaching(reader.read());
    if (done) throw new ApiError(0, "The connection broke before the answer's end.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = parseJson(line.slice("data: ".length));
      if (event.error) throw new ApiError(502, event.error.message);
      yield event;
    }
  }
}

/** `fetch` cannot report how much of a body it has sent. */
export function upload(file, keepSeconds, onProgress, signal) {
  const form = new FormData();
  form.set("purpose", "batch");
  form.set("expires_after[anchor]", "created_at");
  form.set("expires_after[seconds]", keepSeconds);
  form.set("file", file);
  const request = new XMLHttpRequest();
  request.open("POST", "v1/files");
  for (const header of Object.entries(authorization())) request.setRequestHeader(...header);
  request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
  signal.throwIfAborted();
  signal.addEventListener("abort", () => request.abort());
  return new Promise((resolve, reject) => {
    request.onabort = () => reject(signal.reason);
    request.onerror = () =>
      reject(new ApiError(0, "The upload broke off. The file may be over the service's limit."));
    request.onload = () =>
      request.status === 200
        ? resolve(parseJson(request.responseText))
        : reject(refusal(request.status, request.responseText));
    request.send(form);
  });
}
