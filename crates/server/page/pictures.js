/** The pictures that go with a message. Each is kept as the data URI that the server takes. */

import { find, make } from "./dom.js";

const input = find("#picture-files", HTMLInputElement);
const tray = find("#tray", HTMLElement);
const message = find("#message", HTMLTextAreaElement);
const problem = find("#chat-problem", HTMLElement);

/** @type {string[]} */
let waiting = [];

/** Lets the user choose or paste pictures. */
export function offerPictures() {
  const button = find("#add-picture", HTMLButtonElement);
  button.hidden = false;
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    void addFiles([...(input.files ?? [])]);
    input.value = "";
    message.focus();
  });
  message.addEventListener("paste", (event) => {
    // Office programs put a picture of the copied text beside it.
    if (!event.clipboardData?.types.includes("text/plain")) void addFiles([...(event.clipboardData?.files ?? [])]);
  });
}

export function hasPictures() {
  return waiting.length > 0;
}

/** Empties the tray, and returns what was in it. */
export function takePictures() {
  const taken = waiting;
  setWaiting([]);
  return taken;
}

/** @param {string[]} pictures */
export function returnPictures(pictures) {
  setWaiting([...pictures, ...waiting]);
}

/**
 * The page may show only blobs.
 * @param {string} uri
 */
export function thumbnail(uri) {
  const bytes = Uint8Array.from(atob(uri.slice(uri.indexOf(",") + 1)), (letter) => letter.charCodeAt(0));
  const src = URL.createObjectURL(new Blob([bytes]));
  const release = () => URL.revokeObjectURL(src);
  return make("img", { className: "thumbnail", alt: "Your picture", src, onload: release, onerror: release });
}

/** @param {File[]} files */
async function addFiles(files) {
  problem.textContent = "";
  for (const file of files) {
    const uri = input.accept.split(",").includes(file.type) ? await read(file) : null;
    if (uri) setWaiting([...waiting, uri]);
    else problem.textContent = `${file.name} cannot be read as a PNG, JPEG or WebP picture.`;
  }
}

/**
 * @param {File} file
 * @returns {Promise<string | null>}
 */
function read(file) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(file.size > 0 && typeof reader.result === "string" ? reader.result : null);
    reader.readAsDataURL(file);
  });
}

/** @param {string[]} pictures */
function setWaiting(pictures) {
  waiting = pictures;
  const buttons = pictures.map((uri, index) => {
    const onclick = () => {
      setWaiting(waiting.filter((_, other) => other !== index));
      message.focus();
    };
    const label = `Remove picture ${index + 1}`;
    return make("button", { type: "button", title: label, ariaLabel: label, onclick }, [thumbnail(uri)]);
  });
  tray.replaceChildren(...buttons);
}
