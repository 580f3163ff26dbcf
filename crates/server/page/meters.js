/** The live view of the server, from `/metrics`. */

import { explain, request } from "./api.js";
import { find, make, pause, setText } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const SAMPLE_MILLISECONDS = 1000;
const SAMPLES_SHOWN = 60;

/** A figure, and the last minute of it. */
class Meter {
  /** @param {string} title */
  constructor(title) {
    /** @type {number[]} */
    this.history = [];
    this.figure = make("strong", {}, ["–"]);
    this.detail = make("small", { className: "quiet" });
    this.line = document.createElementNS(SVG, "polyline");
    const chart = document.createElementNS(SVG, "svg");
    chart.setAttribute("viewBox", `0 0 ${SAMPLES_SHOWN - 1} 100`);
    chart.setAttribute("preserveAspectRatio", "none");
    chart.ariaHidden = "true";
    chart.append(this.line);
    const parts = [make("span", { className: "quiet" }, [title]), this.figure, this.detail, chart];
    this.element = make("div", { className: "meter", role: "group", ariaLabel: title }, parts);
    find("#meters", HTMLElement).append(this.element);
  }

  /**
   * @param {{ value: number, most?: number, figure: string, detail: string }} sample
   */
  add({ value, most = 0, figure, detail }) {
    this.history = [...this.history, value].slice(-SAMPLES_SHOWN);
    const [top, left] = [Math.max(most, ...this.history) || 1, SAMPLES_SHOWN - this.history.length];
    const points = this.history.map((past, index) => `${left + index},${97 - (92 * past) / top}`);
    this.line.setAttribute("points", `${left},110 ${points.join(" ")} ${SAMPLES_SHOWN + 1},110`);
    setText(this.figure, figure);
    setText(this.detail, detail);
  }
}

/**
 * @param {number} bytes
 * @param {1000 | 1024} base Memory is counted in powers of two, and drives in powers of ten.
 */
function size(bytes, base) {
  const units = base === 1024 ? ["MiB", "GiB", "TiB"] : ["MB", "GB", "TB"];
  const power = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log(bytes) / Math.log(base)) - 2));
  const count = bytes / base ** (power + 2);
  return `${count.toFixed(count >= 100 || count === 0 ? 0 : 1)} ${units[power]}`;
}

/** Each sample by its name without `dipper_`, with the time as `seconds`. */
async function sample() {
  const text = await (await request("metrics")).text();
  const values = [...text.matchAll(/^dipper_(\w+) (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]);
  /** @type {Record<string, number>} */
  const all = { ...Object.fromEntries(values), seconds: performance.now() / 1000 };
  return (/** @type {string} */ name) => all[name] ?? 0;
}

/** @param {boolean} hasText */
export async function watchMeters(hasText) {
  const connection = find("#connection", HTMLElement);
  const [memory, gpu] = [new Meter("Memory"), new Meter("GPU")];
  const [hits, disk, speed] = [new Meter("Expert hits"), new Meter("Disk"), new Meter("Tokens")];
  gpu.element.hidden = true;
  hits.element.hidden = speed.element.hidden = !hasText;

  /**
   * @param {(name: string) => number} now
   * @param {(name: string) => number} before
   */
  function show(now, before) {
    // A server that has started again counts from zero.
    const gain = (/** @type {string} */ name) => Math.max(0, now(name) - before(name));
    const rate = (/** @type {string} */ name) => gain(name) / (gain("seconds") || 1);
    const held = (/** @type {string} */ name) => {
      const [value, most] = [now(`${name}_bytes`), now(`${name}_planned_bytes`)];
      return { value, most, figure: size(value, 1024), detail: `of ${size(most, 1024)} planned` };
    };
    memory.add(held("memory"));
    gpu.add(held("gpu_memory"));
    gpu.element.hidden = now("gpu_memory_planned_bytes") === 0;

    const count = gain("expert_requests_total") > 0 ? gain : now;
    const share = count("expert_hits_total") / count("expert_requests_total");
    const detail = Number.isNaN(share)
      ? "none has streamed"
      : count === gain
        ? "in the last second"
        : "since the start";
    hits.add({
      value: share || 0,
      most: 1,
      figure: Number.isNaN(share) ? "–" : `${(100 * share).toFixed(1)}%`,
      detail,
    });

    const [bytes, tokens] = [rate("disk_read_bytes_total"), rate("generated_tokens_total")];
    const read = size(now("disk_read_bytes_total"), 1000);
    disk.add({ value: bytes, figure: `${size(bytes, 1000)}/s`, detail: `${read} read in all` });
    const requests = `${now("requests_running")} running, ${now("requests_waiting")} waiting`;
    speed.add({ value: tokens, figure: `${tokens.toFixed(tokens ? 1 : 0)}/s`, detail: requests });
  }

  for (let before; ; await pause(SAMPLE_MILLISECONDS)) {
    if (document.hidden) continue;
    try {
      const now = await sample();
      show(now, before ?? now);
      before = now;
      setText(connection, "");
    } catch (error) {
      setText(connection, explain(error));
    }
  }
}
