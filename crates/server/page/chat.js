/** The conversation. */

import { events, explain, request } from "./api.js";
import { find, make, setText, tab } from "./dom.js";
import { showMarkdown } from "./markdown.js";
import { hasPictures, returnPictures, takePictures, thumbnail } from "./pictures.js";

/** @typedef {{ question: string, pictures?: string[], reasoning: string, answer: string, remark: string }} Turn */
/** @typedef {{ prompt_tokens: number, completion_tokens: number, prompt_tokens_details: { cached_tokens: number } }} Usage */
/** @typedef {{ delta: { content?: string, reasoning_content?: string }, finish_reason: string | null }} Choice */
/** @typedef {{ choices?: Choice[], usage?: Usage, error?: { message: string } }} Chunk */

const SAVED = "dipper.chat.1";

/** The browser shares its processors with the model, so it draws only this often. */
const DRAW_MILLISECONDS = 100;

const form = find("#chat-form", HTMLFormElement);
const message = find("#message", HTMLTextAreaElement);
const scroller = find("#scroller", HTMLElement);
const list = find("#turns", HTMLElement);
const problem = find("#chat-problem", HTMLElement);
const options = find("#chat-options", HTMLElement);
const showOptions = find("#show-options", HTMLButtonElement);
const send = find("#send", HTMLButtonElement);
const stop = find("#stop", HTMLButtonElement);

/** @type {Turn[]} */
let turns = tab.read(SAVED) ?? [];

/** @type {AbortController | null} */
let answering = null;

export function startChat() {
  for (const turn of turns) new TurnView(turn).draw();
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!answering && (message.value.trim() || hasPictures())) void ask(message.value);
  });
  // A field that is hidden cannot show what is wrong with it.
  form.addEventListener("invalid", () => setOptionsShown(true), { capture: true });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && form.checkVisibility()) answering?.abort();
  });
  stop.addEventListener("click", () => answering?.abort());
  showOptions.addEventListener("click", () => setOptionsShown(showOptions.ariaExpanded !== "true"));
  find("#new-chat", HTMLButtonElement).addEventListener("click", () => {
    answering?.abort();
    turns = [];
    tab.write(SAVED, turns);
    list.replaceChildren();
    takePictures();
    problem.textContent = "";
    message.focus();
  });
}

export function enterChat() {
  scroller.scrollTop = scroller.scrollHeight;
  message.focus();
}

/** @param {boolean} isShown */
function setOptionsShown(isShown) {
  options.hidden = !isShown;
  showOptions.ariaExpanded = String(isShown);
}

/** @param {AbortController | null} controller */
function setAnswering(controller) {
  if (document.activeElement === send || document.activeElement === stop) message.focus();
  answering = controller;
  send.hidden = controller !== null;
  stop.hidden = controller === null;
  // A screen reader then reads the answer once, when it is whole.
  scroller.ariaBusy = String(controller !== null);
}

/** @param {Turn} turn */
function asking({ question, pictures = [] }) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length > 0 ? [...parts, { type: "text", text: question }] : question };
}

/** @param {Turn} latest */
function bodyFor(latest) {
  const system = find("#system", HTMLTextAreaElement).value;
  const earlier = turns.flatMap((turn) => [
    asking(turn),
    { role: "assistant", content: turn.answer, reasoning_content: turn.reasoning || undefined },
  ]);
  const number = (/** @type {string} */ selector) => {
    const { value } = find(selector, HTMLInputElement);
    return value === "" ? undefined : Number(value);
  };
  return JSON.stringify({
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...earlier, asking(latest)],
    reasoning_effort: find("#effort", HTMLSelectElement).value || undefined,
    temperature: number("#temperature"),
    max_completion_tokens: number("#most-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  });
}

/** @param {string} question */
async function ask(question) {
  const controller = new AbortController();
  const turn = { question, pictures: takePictures(), reasoning: "", answer: "", remark: "Reading the prompt…" };
  const [body, conversation, view] = [bodyFor(turn), turns, new TurnView(turn)];
  message.value = problem.textContent = "";
  setAnswering(controller);
  view.draw();
  scroller.scrollTop = scroller.scrollHeight;
  const drawing = setInterval(() => view.draw(), DRAW_MILLISECONDS);
  try {
    await receive(turn, { method: "POST", body, signal: controller.signal });
  } catch (error) {
    turn.remark = controller.signal.aborted ? "Stopped" : "Broke off";
    if (!controller.signal.aborted) problem.textContent = explain(error);
    if (!turn.answer && !turn.reasoning) {
      // The question goes back to where it can be changed and sent again.
      view.remove();
      if (conversation !== turns) return;
      message.value = [question, message.value].filter(Boolean).join("\n");
      returnPictures(turn.pictures);
      return;
    }
  } finally {
    clearInterval(drawing);
    view.draw();
    setAnswering(null);
  }
  conversation.push(turn);
  tab.write(SAVED, turns);
}

/**
 * Fills a turn as its answer comes.
 * @param {Turn} turn
 * @param {RequestInit} call
 */
async function receive(turn, call) {
  const asked = performance.now();
  let [first, last, pieces, isCutOff] = [0, 0, 0, false];
  const speed = (/** @type {number} */ tokens) => {
    const rate = (1000 * (tokens - 1)) / (last - first);
    return pieces > 1 && last > first ? `${rate.toFixed(rate < 10 ? 2 : 1)} tokens/s` : "";
  };
  for await (const event of events(await request("v1/chat/completions", call))) {
    const { choices: [choice] = [], usage, error } = /** @type {Chunk} */ (event);
    if (error) throw new Error(error.message);
    isCutOff ||= choice?.finish_reason === "length";
    if (choice?.delta.content || choice?.delta.reasoning_content) {
      turn.answer += choice.delta.content ?? "";
      turn.reasoning += choice.delta.reasoning_content ?? "";
      first ||= performance.now();
      pieces += 1;
    }
    if (choice) last = performance.now();
    // Until the end brings the count, a piece stands for a token.
    if (first) turn.remark = speed(pieces).replace(/^./, "About $&") || "Writing…";
    if (usage) {
      const facts = [
        isCutOff ? "Cut off at the limit of tokens" : "",
        `${usage.completion_tokens} tokens`,
        speed(usage.completion_tokens),
        first ? `first after ${((first - asked) / 1000).toFixed(2)} s` : "",
        `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens reused`,
      ];
      turn.remark = facts.filter(Boolean).join(" · ");
    }
  }
}

class TurnView {
  /** @param {Turn} turn */
  constructor(turn) {
    this.turn = turn;
    this.drawn = { reasoning: "", answer: "" };
    this.reasoning = make("div", { className: "markdown" });
    this.answer = make("div", { className: "markdown" });
    this.aside = make("details", { open: true }, [make("summary", {}, ["Reasoning"]), this.reasoning]);
    this.remark = make("p", { className: "quiet" });
    this.elements = [
      make("article", { className: "question", ariaLabel: "You" }, [
        ...(turn.pictures ?? []).map(thumbnail),
        turn.question,
      ]),
      make("article", { className: "answer", ariaLabel: "The model" }, [this.aside, this.answer, this.remark]),
    ];
    list.append(...this.elements);
  }

  draw() {
    const { turn, drawn } = this;
    const isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
    this.aside.hidden = !turn.reasoning;
    if (turn.answer && !drawn.answer) this.aside.open = false;
    for (const part of /** @type {const} */ (["reasoning", "answer"])) {
      if (drawn[part] !== turn[part]) showMarkdown(this[part], turn[part]);
      drawn[part] = turn[part];
    }
    setText(this.remark, turn.remark);
    if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  }

  remove() {
    for (const element of this.elements) element.remove();
  }
}
