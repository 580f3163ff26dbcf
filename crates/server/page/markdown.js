/**
 * The Markdown that models write, as nodes: headings, lists, quotes, code, tables, emphasis and links.
 * HTML stays text, and an image becomes a link, so that no answer can make the browser fetch anything.
 */

import { make } from "./dom.js";
import { inline } from "./spans.js";

/** Deeper lists and quotes are shown as they were written. */
const DEEPEST = 16;
const MOST_COLUMNS = 64;

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: {1,4}|$)/;

/** The page's own name is the first level. */
const HEADINGS = /** @type {const} */ (["h2", "h3", "h4", "h5", "h6"]);

/**
 * Shows `text` in `target`. Blocks that have not changed stay, and with them what the user has selected.
 * @param {HTMLElement} target
 * @param {string} text
 */
export function showMarkdown(target, text) {
  const fresh = blocks(new Lines(text.split(/\r\n?|\n/)), 0);
  const old = [...target.children];
  for (const [index, block] of fresh.entries()) {
    if (!old[index]) target.append(block);
    else if (!old[index].isEqualNode(block)) old[index].replaceWith(block);
  }
  for (const block of old.slice(fresh.length)) block.remove();
}

class Lines {
  /** @param {string[]} lines */
  constructor(lines) {
    this.lines = lines;
    this.position = 0;
  }

  get areLeft() {
    return this.position < this.lines.length;
  }

  peek(ahead = 0) {
    return this.lines[this.position + ahead] ?? "";
  }

  take() {
    return this.lines[this.position++] ?? "";
  }

  /** @param {(line: string) => boolean} belongs */
  takeWhile(belongs) {
    const taken = [];
    while (this.areLeft && belongs(this.peek())) taken.push(this.take());
    return taken;
  }
}

/** @param {string} line */
const isBlank = (line) => line.trim() === "";

/** @param {string} line */
const indentOf = (line) => line.search(/[^ ]|$/);

/**
 * @param {Lines} lines
 * @param {number} depth
 * @returns {HTMLElement[]}
 */
function blocks(lines, depth) {
  if (depth > DEEPEST) return [make("p", {}, [lines.lines.join("\n")])];
  const found = [];
  for (lines.takeWhile(isBlank); lines.areLeft; lines.takeWhile(isBlank)) {
    found.push((readerOf(lines) ?? paragraph)(lines, depth));
  }
  return found;
}

/**
 * What reads the block that starts at the next line, unless it is a paragraph.
 * @param {Lines} lines
 * @returns {((lines: Lines, depth: number) => HTMLElement) | undefined}
 */
function readerOf(lines) {
  const line = lines.peek();
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  return startsTable(line, lines.peek(1)) ? table : undefined;
}

/** @param {Lines} lines */
function paragraph(lines) {
  const text = [lines.take(), ...lines.takeWhile((line) => !isBlank(line) && !readerOf(lines))];
  return make("p", {}, inline(text.join("\n").trim()));
}

/**
 * One that is still being written has no closing fence yet.
 * @param {Lines} lines
 */
function code(lines) {
  const [, indent = "", fence = ""] = FENCE.exec(lines.take()) ?? [];
  const body = lines.takeWhile((line) => !(line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim())));
  lines.take();
  const text = body.map((line) => line.slice(Math.min(indent.length, indentOf(line)))).join("\n");
  return make("pre", {}, [make("code", {}, [text])]);
}

/** @param {Lines} lines */
function heading(lines) {
  const line = lines.take().trim();
  const level = line.search(/[^#]|$/);
  return make(HEADINGS[level - 1] ?? "h6", {}, inline(line.slice(level).replace(/ #+$/, "").trim()));
}

/** @param {Lines} lines */
function rule(lines) {
  lines.take();
  return make("hr");
}

/**
 * @param {Lines} lines
 * @param {number} depth
 */
function quote(lines, depth) {
  const inner = lines.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return make("blockquote", {}, blocks(new Lines(inner), depth + 1));
}

/**
 * Models indent by two, three or four, so whatever is two deeper than an item's marker belongs to it.
 * @param {Lines} lines
 * @param {number} depth
 */
function list(lines, depth) {
  const start = /^ *\d/.test(lines.peek()) ? Number.parseInt(lines.peek(), 10) : null;
  const items = [];
  for (let item = ITEM.exec(lines.peek()); item && !RULE.test(lines.peek()); item = ITEM.exec(lines.peek())) {
    const [{ length }, indent = "", marker = ""] = item;
    if (/\d/.test(marker) !== (start !== null)) break;
    const first = lines.take().slice(length);
    const rest = lines.takeWhile((line) => isBlank(line) || indentOf(line) >= indent.length + 2);
    const inner = [first, ...rest.map((line) => line.slice(Math.min(length, indentOf(line))))];
    items.push(make("li", {}, blocks(new Lines(inner), depth + 1)));
  }
  return start === null ? make("ul", {}, items) : make("ol", { start }, items);
}

/** @param {string} line */
function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/**
 * @param {string} line
 * @param {string} next
 */
function startsTable(line, next) {
  if (!line.includes("|") || !next.includes("|")) return false;
  const rules = cells(next);
  return (
    rules.length <= MOST_COLUMNS && rules.length === cells(line).length && rules.every((it) => /^:?-+:?$/.test(it))
  );
}

/** @param {Lines} lines */
function table(lines) {
  const titles = lines.take();
  const alignments = cells(lines.take()).map((it) =>
    !it.endsWith(":") ? "" : it.startsWith(":") ? "center" : "right",
  );
  const row = (/** @type {"th" | "td"} */ tag, /** @type {string} */ line) => {
    const made = cells(line).map((cell, column) => make(tag, { className: alignments[column] ?? "" }, inline(cell)));
    return make("tr", {}, made);
  };
  const body = lines.takeWhile((line) => line.includes("|")).map((line) => row("td", line));
  return make("table", {}, [make("thead", {}, [row("th", titles)]), make("tbody", {}, body)]);
}
