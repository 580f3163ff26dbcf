/** The form for clips, their list and the player. */

import { explain, hasKey, request } from "./api.js";
import { find, make, pause, setText } from "./dom.js";

/**
 * @typedef {object} Job
 * @property {string} id
 * @property {"queued" | "in_progress" | "completed" | "failed"} status
 * @property {number} progress
 * @property {string | null} phase
 * @property {string} prompt
 * @property {string} size
 * @property {string} seconds
 * @property {number} steps
 * @property {number} seed
 * @property {string[]} notes
 * @property {{ message: string } | null} error
 */

const PAGE_LENGTH = 20;
const POLL_MILLISECONDS = 1000;

const form = find("#video-form", HTMLFormElement);
const problem = find("#video-problem", HTMLElement);
const list = find("#jobs", HTMLElement);
const stage = find("#stage", HTMLElement);
const player = find("#player", HTMLVideoElement);
const older = find("#older", HTMLButtonElement);

/** @type {Map<string, JobView>} */
const views = new Map();
let pagesShown = 1;
let latestRefresh = 0;
/** The job whose clip the player has. */
let shown = "";

export async function startVideo() {
  for (const box of form.querySelectorAll(".keyframe")) startKeyframe(box);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    void attempt(submit);
  });
  older.addEventListener("click", () => {
    pagesShown += 1;
    void attempt(refresh);
  });
  for (; ; await pause(POLL_MILLISECONDS)) {
    // The meters tell of a server that is away.
    if (!document.hidden && form.checkVisibility()) await refresh().catch(() => {});
  }
}

export function enterVideo() {
  find("textarea", HTMLElement, form).focus();
  void attempt(refresh);
}

/** @param {() => Promise<void>} action */
async function attempt(action) {
  problem.textContent = "";
  await action().catch((error) => {
    problem.textContent = explain(error);
    problem.scrollIntoView({ block: "nearest" });
  });
}

/** @param {Element} box */
function startKeyframe(box) {
  const input = find("input", HTMLInputElement, box);
  const picture = find("img", HTMLImageElement, box);
  const remove = find("button", HTMLButtonElement, box);
  const preview = () => {
    const file = input.files?.[0];
    URL.revokeObjectURL(picture.src);
    if (file) picture.src = URL.createObjectURL(file);
    picture.hidden = remove.hidden = !file;
  };
  input.accept = "image/png,image/jpeg,image/webp";
  input.addEventListener("change", preview);
  remove.addEventListener("click", () => {
    input.value = "";
    input.focus();
    preview();
  });
  preview();
}

async function submit() {
  const button = find("#make", HTMLButtonElement);
  if (button.ariaDisabled === "true") return;
  const body = new FormData();
  for (const [name, value] of new FormData(form)) {
    if (value instanceof File ? value.name : value) body.append(name, value);
  }
  if (!body.has("seed")) body.append("seed", String(Math.floor(Math.random() * 2 ** 32)));
  button.ariaDisabled = "true";
  try {
    /** @type {Job} */
    const job = await (await request("v1/videos", { method: "POST", body })).json();
    const view = views.get(job.id) ?? new JobView(job);
    await refresh();
    view.element.scrollIntoView({ block: "nearest" });
  } finally {
    button.ariaDisabled = "false";
  }
}

async function refresh() {
  const ticket = ++latestRefresh;
  /** @type {Job[]} */
  const jobs = [];
  let hasMore = true;
  for (let page = 0; page < pagesShown && hasMore; page++) {
    const after = page > 0 ? `&after=${jobs.at(-1)?.id}` : "";
    const reply = await (await request(`v1/videos?limit=${PAGE_LENGTH}${after}`)).json();
    jobs.push(...reply.data);
    hasMore = reply.has_more;
  }
  if (ticket !== latestRefresh) return;

  const isDone = (/** @type {Job} */ job) => job.status === "completed";
  const justDone = jobs.find((job) => isDone(job) && !isDone(views.get(job.id)?.job ?? job));
  for (const view of views.values()) {
    if (!jobs.some((job) => job.id === view.job.id)) view.remove();
  }
  for (const [index, job] of jobs.entries()) {
    const view = views.get(job.id) ?? new JobView(job);
    view.draw(job);
    // Moving an element would take the focus from it.
    if (list.children[index] !== view.element) list.insertBefore(view.element, list.children[index] ?? null);
  }
  older.hidden = !hasMore;
  find("#no-jobs", HTMLElement).hidden = jobs.length > 0;
  const next = shown ? player.paused && justDone : jobs.find(isDone);
  if (next) await show(next);
}

/**
 * Puts a clip into the player, or empties it.
 * @param {Job | null} job
 */
async function show(job) {
  shown = job?.id ?? "";
  for (const view of views.values()) view.element.ariaCurrent = String(view.job.id === shown);
  stage.hidden = true;
  URL.revokeObjectURL(player.src);
  player.removeAttribute("src");
  player.load();
  if (!job) return;
  // A player cannot send the key, and a key must not go into an address, so then the clip is fetched whole.
  const path = `v1/videos/${job.id}/content`;
  const clip = hasKey() ? await (await request(path)).blob() : null;
  if (shown !== job.id) return;
  player.src = clip ? URL.createObjectURL(clip) : path;
  Object.assign(find("#download", HTMLAnchorElement), { href: player.src, download: `${job.id}.mp4` });
  setText(find("#caption", HTMLElement), job.prompt);
  stage.hidden = false;
}

class JobView {
  /** @param {Job} job */
  constructor(job) {
    this.job = job;
    this.facts = make("small", { className: "quiet", title: job.notes.join("\n") });
    this.bar = make("progress", { max: 100, ariaLabel: "Progress" });
    this.failure = make("p", { className: "problem" });
    this.playButton = make("button", { type: "button", onclick: () => attempt(() => this.play()) }, ["Play"]);
    this.deleteButton = make("button", {
      type: "button",
      className: "plain",
      onclick: () => attempt(() => this.delete()),
    });
    const buttons = make("div", { className: "row" }, [this.playButton, this.deleteButton]);
    const parts = [
      make("span", { className: "prompt", title: job.prompt }, [job.prompt]),
      this.facts,
      buttons,
      this.bar,
      this.failure,
    ];
    this.element = make("li", { className: "job card" }, parts);
    views.set(job.id, this);
  }

  get isOver() {
    return this.job.status === "completed" || this.job.status === "failed";
  }

  /** @param {Job} job */
  draw(job) {
    this.job = job;
    const running = `${job.progress}%, ${job.phase ?? "starting"}`;
    const state = { queued: "Waiting", in_progress: running, completed: "Done", failed: "Failed" }[job.status];
    const facts = [state, job.size.replace("x", "×"), `${job.seconds} s`, `${job.steps} steps`, `seed ${job.seed}`];
    setText(this.facts, facts.join(" · "));
    setText(this.failure, job.error ? explain(job.error.message) : "");
    setText(this.deleteButton, this.isOver ? "Delete" : "Cancel");
    this.bar.value = job.progress;
    this.bar.hidden = job.status !== "in_progress";
    this.playButton.hidden = job.status !== "completed";
  }

  async play() {
    if (shown !== this.job.id || stage.hidden) await show(this.job);
    player.focus();
    await player.play();
  }

  async delete() {
    const question = this.isOver ? "Delete this clip for good?" : "Cancel this clip, and lose the work on it?";
    if (this.job.status !== "failed" && !confirm(question)) return;
    await request(`v1/videos/${this.job.id}`, { method: "DELETE" });
    await refresh();
  }

  remove() {
    if (this.element.contains(document.activeElement)) list.focus();
    this.element.remove();
    views.delete(this.job.id);
    if (shown === this.job.id) void show(null);
  }
}
