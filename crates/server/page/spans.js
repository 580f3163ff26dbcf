/** Markdown within a block: code, emphasis and links. */

import { make } from "./dom.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];

/** A run of markers looks for its partner among so many earlier ones. */
const MOST_OPEN = 32;

// Every repetition is bounded or cannot overlap, so the time is linear in the text.
const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[\s\S]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<bracketed>https?:\/\/[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()`*]|\([^\s()]{0,200}\)){1,2000}(?<![.,:;!?'"_~\]]))/,
    /(?<run>\*+|_+|~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/**
 * @param {string} text
 * @param {boolean} isInLink
 * @returns {(Node | string)[]}
 */
export function inline(text, isInLink = false) {
  /** @type {(Node | string)[]} */
  const nodes = [];
  /** @type {Opening[]} */
  const open = [];
  let end = 0;
  for (const match of text.matchAll(TOKEN)) {
    const { escaped, code, label, target, bracketed, bare, run } = match.groups ?? {};
    const address = bracketed ?? bare;
    nodes.push(text.slice(end, match.index));
    end = match.index + match[0].length;
    if (escaped) nodes.push(escaped);
    else if (code) nodes.push(make("code", {}, [code.replace(/^ (.+) $/s, "$1")]));
    else if (run) emphasise(nodes, open, run, [text.charAt(match.index - 1), text.charAt(end)]);
    else if (isInLink) nodes.push(match[0]);
    else nodes.push(link(target ?? address ?? "", label || target || address || "") ?? match[0]);
  }
  nodes.push(text.slice(end));
  return nodes.filter((node) => node !== "");
}

/**
 * Nothing, unless it leads to the web or to mail.
 * @param {string} target
 * @param {string} label
 */
function link(target, label) {
  if (!URL.canParse(target)) return undefined;
  const { href, protocol } = new URL(target);
  if (!SAFE_SCHEMES.includes(protocol)) return undefined;
  const children = label === target ? [label] : inline(label, true);
  return make("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}

/** @typedef {{ run: string, index: number }} Opening Markers that are still text, at that index of the nodes. */

/**
 * Closes what a run of markers can close, and leaves the rest of it as text that a later run may close.
 * @param {(Node | string)[]} nodes
 * @param {Opening[]} open
 * @param {string} run
 * @param {[string, string]} neighbours
 */
function emphasise(nodes, open, run, [before, after]) {
  const marker = run.charAt(0);
  const isLetter = (/** @type {string} */ character) => /[\p{L}\p{N}]/u.test(character);
  // Neither snake_case nor 2*3*4 nor ~5 is emphasis.
  const isInWord = marker === "_" ? isLetter : (/** @type {string} */ it) => run.length === 1 && /\w/.test(it);
  const isMarkup = run.length <= 3 && (marker !== "~" || run.length === 2);
  let rest = run;
  while (rest && isMarkup && before.trim() && !isInWord(after)) {
    const place = open.findLastIndex((opening) => opening.run.startsWith(marker));
    const opening = open[place];
    if (!opening) break;
    const used = Math.min(2, rest.length, opening.run.length);
    const inner = nodes.splice(opening.index + 1);
    [rest, opening.run] = [rest.slice(used), opening.run.slice(used)];
    nodes[opening.index] = opening.run;
    nodes.push(make(marker === "~" ? "del" : used === 2 ? "strong" : "em", {}, inner));
    open.length = opening.run ? place + 1 : place;
  }
  if (rest && isMarkup && after.trim() && !isInWord(before) && open.length < MOST_OPEN) {
    open.push({ run: rest, index: nodes.length });
  }
  nodes.push(rest);
}
