// Uses the page that examples/web/build.py makes, in Chromium. Fails on any error in its console.
//
//     npm install --prefix FOLDER playwright-core
//     node bench/run_on/web_page.mjs SITE FOLDER [SCREENSHOT]

import assert from "node:assert/strict";
import { execSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createRequire } from "node:module";
import { resolve } from "node:path";

const [site, folder, screenshot] = process.argv.slice(2);
const { chromium } = createRequire(resolve(folder, "index.js"))("playwright-core");
const serving = ["-u", "-m", "http.server", "--bind", "127.0.0.1", "--directory", site, "0"];
const server = spawn("python3", serving, { stdio: ["ignore", "pipe", "ignore"] });
process.on("exit", () => server.kill());
const [address] = `${await once(server.stdout, "data")}`.match(/http:[^)]+/);

const browser = await chromium.launch({
  executablePath: execSync("command -v chromium", { encoding: "utf8" }).trim(),
  args: ["--disable-gpu", "--disable-quic"],
});
const errors = [];
try {
  const page = await browser.newPage({ viewport: { width: 800, height: 600 } });
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("console", (line) => ["error", "warning"].includes(line.type()) && errors.push(line.text()));
  await page.goto(address);
  const best = () => page.locator("#ranking li").first().textContent();
  assert.match(await best(), /soup/);
  await page.fill("#question", "Who won the football match?");
  assert.match(await best(), /goalkeeper/);
  await page.fill("#question", "Will I need an umbrella?");
  assert.match(await best(), /rain is/);
  console.log(await page.textContent("#status"));
  if (screenshot) await page.screenshot({ path: screenshot });
} finally {
  await browser.close();
  server.kill();
  console.log("errors in the console:", errors);
}
assert.deepEqual(errors, []);
