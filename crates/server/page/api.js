/** Requests to the server, with its key. */

import { find, tab } from "./dom.js";

const KEY = "dipper.key.1";

const dialog = find("#key-dialog", HTMLDialogElement);
const field = find("#key", HTMLInputElement);

/** @type {string} */
let key = tab.read(KEY) ?? "";

export function hasKey() {
  return key !== "";
}

/** All requests that lack the key wait for the one dialog. */
function askForKey() {
  if (!dialog.open) {
    find("#key-problem", HTMLElement).textContent = hasKey() ? "The server refused that key." : "";
    dialog.showModal();
  }
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
}

dialog.addEventListener("submit", () => {
  key = field.value.trim();
  field.value = "";
  tab.write(KEY, key);
});

/**
 * A successful response. Any other is thrown, with the server's words.
 * @param {string} path
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
export async function request(path, options = {}) {
  for (;;) {
    const sent = key;
    const response = await fetch(path, { ...options, headers: sent ? { authorization: `Bearer ${sent}` } : {} });
    if (response.ok) return response;
    const body = await response.json().catch(() => null);
    if (response.status !== 401) throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
    if (key === sent) await askForKey();
  }
}

/**
 * The data of each server-sent event, up to `[DONE]`.
 * @param {Response} response
 * @returns {AsyncGenerator<unknown>}
 */
export async function* events(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader?.read(); chunk?.value !== undefined; chunk = await reader?.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("the reply broke off");
}

/**
 * A sentence for the user.
 * @param {unknown} error
 */
export function explain(error) {
  // That is how every browser reports a lost connection, each in words of its own.
  if (error instanceof TypeError) return "The server cannot be reached. Is it still running?";
  const message = error instanceof Error ? error.message : String(error);
  return message.charAt(0).toUpperCase() + message.slice(1);
}
