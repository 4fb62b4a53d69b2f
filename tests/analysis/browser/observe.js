// Uses a page as a reader would, and prints what happened as JSON: `node observe.js PAGE [SCREENSHOT.png]`
import { execFileSync } from "node:child_process";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const [file, screenshot] = process.argv.slice(2);
const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim(),
  chromiumSandbox: process.getuid?.() !== 0,
  args: ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"],
});
const page = await browser.newPage({ viewport: { width: 1440, height: 900 } });
page.setDefaultTimeout(120_000);
/** @type {string[]} */
const problems = [];
page.on("pageerror", (error) => problems.push(String(error)));
page.on("console", (message) => message.type() === "error" && problems.push(message.text()));
page.on("request", (request) => /^(file|data):/.test(request.url()) || problems.push(`requested ${request.url()}`));

await page.goto(pathToFileURL(file).href);
const loadMs = await page.evaluate(() => /** @type {PerformanceNavigationTiming} */ (performance.getEntriesByType("navigation")[0]).domComplete);
if (screenshot) await page.screenshot({ path: screenshot });

const view = () => page.locator("#timeline").evaluate((element) => [Number(element.dataset.from), Number(element.dataset.to)]);
/** How many colours a canvas shows. @param {string} id */
const colours = (id) =>
  page.locator(id).evaluate((/** @type {HTMLCanvasElement} */ canvas) => {
    const pixels = canvas.height ? canvas.getContext("2d")?.getImageData(0, 0, canvas.width, canvas.height) : undefined;
    return new Set(new Uint32Array(pixels?.data.buffer ?? new ArrayBuffer(0))).size;
  });
const names = () => page.locator("#functions td:first-child").allTextContents();

const findings = [];
for (const button of (await page.locator(".finding").all()).slice(0, 4)) {
  await button.click();
  findings.push({ text: await button.textContent(), view: await view(), here: await page.locator(".line.here").allTextContents() });
}
await page.click("#zoom-all");
const whole = await view();
// The slowest of ten redraws, in the page's own time.
const redrawMs = await page.evaluate(() => {
  const times = ["in", "out"].flatMap((way) =>
    Array.from({ length: 5 }, () => {
      const start = performance.now();
      document.getElementById(`zoom-${way}`)?.click();
      return performance.now() - start;
    }),
  );
  return Math.max(...times);
});
const rate = await page.locator("#rate").boundingBox();
if (rate) {
  await page.mouse.move(rate.x + rate.width * 0.5, rate.y + 20);
  await page.mouse.down();
  await page.mouse.move(rate.x + rate.width * 0.75, rate.y + 20);
  await page.mouse.up();
}
const dragged = await view();
await page.click("#zoom-all");
const drawn = { rate: await colours("#rate"), lanes: await colours("#lanes"), flames: await colours("#flames") };
await page.locator("#flames").hover({ position: { x: 3, y: 10 } });
const tip = await page.textContent("#tip");
await page.getByRole("button", { name: "Recorded", exact: true }).click();
const byCalls = await names();
await page.locator("#functions th:first-child button").click();
const byName = await names();

const rest = await page.evaluate(() => ({
  text: document.body.innerText,
  isInjected: "hacked" in window || document.querySelector("#injected, img") !== null,
}));
console.log(JSON.stringify({ problems, loadMs, redrawMs, findings, whole, dragged, drawn, tip, byCalls, byName, ...rest }));
await browser.close();
