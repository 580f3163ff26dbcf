/**
 * Uses the web page in Chromium, against a real `dipper serve` on loopback with the tiny models of the fixtures.
 *
 *     npm ci --prefix tools/page
 *     node tools/page/check.js target/release/dipper [--chromium PROGRAM] [--screenshots DIR]
 *
 * The tiny models write noise, so where the words matter the test plays the chat route itself.
 */

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { cpSync, existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { chromium } from "playwright-core";
import { HOSTILE, MARKDOWN, SHOWCASE } from "./answers.js";

/** @typedef {import("playwright-core").Page} Page */

const FIXTURES = fileURLToPath(new URL("../../fixtures", import.meta.url));
const KEY = "not-a-secret";
const OFFLINE = [
  "--disable-gpu",
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  "--no-proxy-server",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

const { values: flags, positionals } = parseArgs({
  options: { chromium: { type: "string" }, screenshots: { type: "string" } },
  allowPositionals: true,
});
const binary = positionals[0] ?? assert.fail("name the dipper binary");
const onPath = (process.env.PATH ?? "").split(delimiter).map((folder) => join(folder, "chromium"));
const executablePath = flags.chromium ?? onPath.find(existsSync) ?? assert.fail("install chromium, or pass --chromium");

const home = mkdtempSync(join(tmpdir(), "dipper-page-"));
const browser = await chromium.launch({ executablePath, args: OFFLINE });

/**
 * Starts a server and opens its page. Whatever `use` does, the page may neither fail nor reach beyond the server.
 * @param {string[]} more The server's arguments.
 * @param {(page: Page, stop: () => Promise<void>) => Promise<void>} use
 */
async function withPage(more, use) {
  const usual = "serve --json --port 0 --device cpu --threads 1 --no-cache --video-dir".split(" ");
  const env = { ...process.env, HF_HOME: home, HF_HUB_OFFLINE: "1", DIPPER_API_KEY: undefined };
  const server = spawn(binary, [...usual, join(home, "clips"), ...more], { env });
  const exit = once(server, "exit");
  let log = "";
  server.stderr.on("data", (text) => {
    log += text;
  });
  const stop = async () => {
    server.kill();
    assert.deepEqual(await exit, [0, null]);
  };
  const page = await browser.newPage({ viewport: { width: 1200, height: 760 } });
  try {
    const { url } = JSON.parse((await createInterface(server.stdout)[Symbol.asyncIterator]().next()).value);
    /** @type {string[]} */
    const faults = [];
    page.setDefaultTimeout(20_000);
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()));
    page.on("request", (request) => new URL(request.url()).origin === url || faults.push(request.url()));
    page.on("dialog", (dialog) => dialog.accept());
    await page.goto(url);
    await use(page, stop);
    assert.deepEqual(faults, []);
    await stop();
  } catch (error) {
    server.kill("SIGKILL");
    console.error(log);
    throw error;
  } finally {
    await page.close();
  }
}

/**
 * Nothing may be wider than the window, at a phone's width either.
 * @param {Page} page
 * @param {string} name
 */
async function checkLayout(page, name) {
  for (const width of [360, 1200]) {
    await page.setViewportSize({ width, height: 760 });
    const tooWide = await page.$$eval("html, #meters, #scroller, #video-view", (boxes) => {
      return boxes.filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.id || box.tagName);
    });
    assert.deepEqual(tooWide, [], `${name} at ${width} pixels`);
    for (const colorScheme of flags.screenshots ? /** @type {const} */ (["dark", "light"]) : []) {
      await page.emulateMedia({ colorScheme });
      await page.screenshot({ path: `${flags.screenshots}/${name}-${width}-${colorScheme}.png` });
    }
  }
}

/**
 * Types a message where the focus is, and sends it.
 * @param {Page} page
 * @param {string} text
 */
async function say(page, text) {
  await page.keyboard.insertText(text);
  await page.keyboard.press("Enter");
}

/**
 * The answer that the page shows when the model writes these pieces.
 * @param {Page} page
 * @param {object[]} deltas
 */
async function play(page, deltas, ending = "data: [DONE]\n\n") {
  const events = deltas.map((delta) => `data: ${JSON.stringify({ choices: [{ delta }] })}\n\n`);
  await page.route("**/chat/completions", (route) => route.fulfill({ body: events.join("") + ending }), { times: 1 });
  await page.getByRole("button", { name: "New chat" }).click();
  await say(page, "Show me <b>something</b>.");
  await page.locator("#scroller[aria-busy=false] .answer").waitFor();
  return page.locator(".answer > .markdown");
}

/** @param {Page} page */
async function checkKey(page) {
  await page.getByLabel("API key", { exact: true }).waitFor();
  await say(page, "wrong");
  await page.getByText("The server refused that key.").waitFor();
  await checkLayout(page, "key");
  await say(page, KEY);
  await page.locator("#message:focus").waitFor();
}

/** @param {Page} page */
async function checkChat(page) {
  const limit = page.getByLabel("Most tokens");
  await page.getByRole("button", { name: "Options" }).press("Enter");
  await page.getByLabel("Temperature").fill("0");
  await limit.fill("40");
  assert.ok(await page.locator("#add-picture").isHidden());
  await checkLayout(page, "options");
  await page.getByLabel("Message").focus();
  await say(page, "Hello");
  await page.getByText(/40 tokens · [\d.]+ tokens\/s .* 0 of \d+ prompt tokens reused/).waitFor();
  assert.notEqual(await page.locator(".answer details[open] .markdown").innerText(), "");
  await say(page, "And then?");
  await page.getByText(/ [1-9]\d* of \d+ prompt tokens reused/).waitFor();

  const tooLong = "1 ".repeat(20_000);
  await say(page, tooLong);
  await page.getByRole("alert").getByText("Prompt is too long").waitFor();
  assert.equal(await page.getByLabel("Message").inputValue(), tooLong);

  // Only a schema can keep the model from ending before it is stopped.
  const schema = { type: "array", items: { enum: [1, 2] }, minItems: 1000 };
  const endless = {
    reasoning_effort: "none",
    response_format: { type: "json_schema", json_schema: { name: "a", schema } },
  };
  await page.route(
    "**/chat/completions",
    (route) => route.continue({ postData: { ...route.request().postDataJSON(), ...endless } }),
    { times: 1 },
  );
  await limit.fill("");
  await page.getByLabel("Message").fill("Go on");
  await page.keyboard.press("Enter");
  await page.getByText(/About .* tokens\/s/).waitFor();
  await page.keyboard.press("Escape");
  await page.getByText("Stopped", { exact: true }).waitFor();

  const before = await page.locator("#turns").innerText();
  await page.reload();
  await page.locator(".answer").nth(2).waitFor();
  assert.equal(await page.locator("#turns").innerText(), before);
  await page.getByRole("group", { name: "Tokens" }).getByText("0 running").waitFor();
  assert.match(await page.locator("#meters").innerText(), /Memory\s+[1-9][\d.]* MiB\s+of [\d.]+ GiB planned/);
  assert.match(await page.locator("#meters").innerText(), /Expert hits\s+[\d.]+%.*Disk\s+[\d.]+ MB\/s/s);
}

/** @param {Page} page */
async function checkPictures(page) {
  const choose = async (/** @type {string[]} */ names) => {
    const button = page.getByRole("button", { name: "Picture", exact: true });
    const [chooser] = await Promise.all([page.waitForEvent("filechooser"), button.press("Enter")]);
    await chooser.setFiles(names.map((name) => `${FIXTURES}/sight/${name}`));
  };
  await page.getByRole("button", { name: "Options" }).press("Enter");
  await page.getByLabel("Most tokens").fill("4");
  await page.getByLabel("Reasoning").selectOption("none");
  await choose(["colour.png", "dot.png", "large_alpha.png", "cases.json"]);
  await page.getByRole("alert").getByText("cases.json cannot be read").waitFor();
  await page.getByRole("button", { name: "Remove picture 2" }).press("Enter");
  await say(page, "1 ".repeat(2000));
  await page.getByRole("alert").getByText("Prompt is too long").waitFor();
  await checkLayout(page, "tray");

  const [{ text, input_ids }] = JSON.parse(readFileSync(`${FIXTURES}/sight/cases.json`, "utf8")).cases;
  await page.getByLabel("Message").fill(text);
  await page.keyboard.press("Enter");
  await page.getByText(`of ${input_ids.length} prompt tokens reused`).waitFor();
  assert.equal(await page.locator("#tray button").count(), 0);
  await page.reload();
  await page.waitForFunction(() => {
    const shown = [...document.querySelectorAll("img")].filter((picture) => picture.closest(".question"));
    return shown.map((picture) => picture.naturalWidth).join() === "50,130";
  });
  await checkLayout(page, "pictures");
}

/** @param {Page} page */
async function checkAnswers(page) {
  const pieces = SHOWCASE.split(/(?= )/).map((content) => ({ content }));
  const answer = await play(page, [{ reasoning_content: "A *plan*." }, ...pieces]);
  assert.equal(await page.locator(".answer details:not([open]) em").textContent(), "plan");
  assert.equal(await answer.locator("td").count(), 6);
  await checkLayout(page, "chat");

  await play(page, [{ reasoning_content: HOSTILE }, { content: HOSTILE }]);
  assert.equal(await page.locator("#turns :is(b, img, script, iframe, svg, [style], [onerror])").count(), 0);
  const links = await answer.locator("a").evaluateAll((all) => all.map((link) => link.getAttribute("href")));
  assert.deepEqual(links, [`http://127.0.0.1/picture.png`]);
  assert.match(await answer.innerText(), /<img src=x onerror=alert\(1\)>/);

  await play(page, [{ content: "Half an" }], "");
  await page.getByRole("alert").getByText("The reply broke off").waitFor();

  const sources = MARKDOWN.map(([source]) => source);
  const marks = ["*a ", "> ", "- ", "[a](", "`` ` ", "|", "_", "http://a("].map((mark) => mark.repeat(5000));
  const shown = await page.evaluate(
    async (texts) => {
      const { showMarkdown } = await import(`${location.origin}/page/markdown.js`);
      const target = document.createElement("div");
      return texts.map((text) => {
        showMarkdown(target, text);
        return target.innerHTML.replace(/ (title|target|rel)="[^"]*"| class=""/g, "");
      });
    },
    [...sources, ...marks],
  );
  assert.deepEqual(
    sources.map((source, index) => [source, shown[index]]),
    MARKDOWN,
  );
  assert.ok(shown.every((html) => html.startsWith("<")));
}

/**
 * Plays the clip that is in the player.
 * @param {Page} page
 * @param {RegExp} source
 */
async function checkPlayer(page, source) {
  await page.getByRole("button", { name: "Play" }).first().press("Enter");
  const played = await page
    .locator("#stage:not([hidden]) video")
    .evaluate(async (/** @type {HTMLVideoElement} */ video) => {
      await new Promise((resolve, reject) => {
        video.ontimeupdate = () => video.currentTime > 0 && resolve(null);
        setTimeout(reject, 10_000, new Error(`the clip does not play: ${video.error?.message}`));
      });
      video.pause();
      return `${video.videoWidth}×${video.videoHeight} ${video.src}`;
    });
  assert.match(played, source);
}

/** @param {Page} page */
async function checkVideo(page) {
  const make = page.getByRole("button", { name: "Make clip" });
  await page.getByRole("link", { name: "Video" }).press("Enter");
  await page.locator("#video-form textarea:focus").fill("A <b>heron</b> lands on a lake");
  await page.getByLabel("Short edge").fill("32");
  await page.getByLabel("Seconds").fill("0.5");
  await page.getByLabel("Steps").fill("2");
  await page
    .getByLabel("First frame", { exact: true })
    .setInputFiles(`${FIXTURES}/video/golden/inputs/first_64x32.png`);
  await page.getByLabel("Last frame", { exact: true }).setInputFiles(`${FIXTURES}/README.md`);
  await make.press("Enter");
  await page.getByRole("alert").getByText("not a PNG").waitFor();
  await page.getByRole("button", { name: "Remove the last frame" }).press("Enter");
  await make.press("Enter");
  await page.getByText("Done · 64×32 · 0.92 s · 2 steps").waitFor();
  await checkPlayer(page, /^64×32 blob:/);
  assert.equal(await page.locator("#caption").innerText(), "A <b>heron</b> lands on a lake");
  const [download] = await Promise.all([page.waitForEvent("download"), page.getByText("Download").click()]);
  assert.equal(readFileSync(await download.path()).toString("latin1", 4, 8), "ftyp");

  await page.getByRole("button", { name: "Remove the first frame" }).click();
  await page.getByLabel("Short edge").fill("128");
  await page.getByLabel("Seconds").fill("5");
  await page.getByLabel("Steps").fill("200");
  await make.press("Enter");
  await page.getByText(/\d+%, denoising/).waitFor();
  await checkLayout(page, "video");
  await page.getByRole("button", { name: "Cancel" }).press("Enter");
  await page.getByRole("progressbar").waitFor({ state: "detached" });
}

/**
 * With no key and no text model, the player asks for ranges of the clip that the last server made.
 * @param {Page} page
 * @param {() => Promise<void>} stop
 */
async function checkRestart(page, stop) {
  await checkPlayer(page, /^64×32 http:.*\/content$/);
  assert.equal(await page.getByRole("link", { name: "Chat" }).count(), 0);
  await page.getByRole("button", { name: "Delete" }).press("Enter");
  await page.getByText("Clips appear here").waitFor();
  assert.ok(await page.locator("video").isHidden());
  await stop();
  await page.getByText("The server cannot be reached").waitFor();
}

try {
  const [text, video] = [`${FIXTURES}/text/k3`, `${FIXTURES}/video/tiny`];
  const both = [text, "--video-model", video, "--api-key", KEY, "--context", "4096", "--expert-cache", "50%"];
  await withPage([...both, "--memory", "3GiB", "--precision", "exact"], async (page) => {
    for (const check of [checkKey, checkChat, checkAnswers, checkVideo]) await check(page);
  });
  await withPage([video], checkRestart);
  const seeing = join(home, "seeing");
  for (const folder of [text, `${FIXTURES}/sight`]) cpSync(folder, seeing, { recursive: true });
  await withPage([seeing, "--video-model", video, "--context", "1024"], checkPictures);
  console.log(`the page passes in Chromium ${browser.version()}, in ${(performance.now() / 1000).toFixed(1)} s`);
} finally {
  await browser.close();
  rmSync(home, { recursive: true });
}
