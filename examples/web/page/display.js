// Showing the picture and its answer, and announcing that to screen readers.

import { element, text } from "./elements.js";

const TOP = 5;
const LONGEST_SIDE = 1024;
/** The least time between two announcements of the camera's answers. */
const ANNOUNCE_MS = 2000;
const WHO = {
  browser: "Answered in the browser",
  server: "Answered by the server",
  split: "Started here, finished by the server",
};

/** What the header says while there is no answer. */
let idleHeader = text("about").textContent ?? "";
let announced = { gist: "", at: -Infinity };

/** @param {string} words */
export function showModels(words) {
  text("about").textContent = idleHeader = words;
}

/** @param {"hint" | "photo" | "video"} shown */
export function showView(shown) {
  for (const id of ["hint", "photo", "video"]) text(id).hidden = id !== shown;
}

/** @param {ImageBitmap} photo */
export function showPhoto(photo) {
  const canvas = element("photo", HTMLCanvasElement);
  const shrink = Math.min(1, LONGEST_SIDE / Math.max(photo.width, photo.height));
  canvas.width = Math.ceil(photo.width * shrink);
  canvas.height = Math.ceil(photo.height * shrink);
  const context = canvas.getContext("2d");
  if (!context) throw new Error("This browser gives no canvas");
  context.fillStyle = "white"; // As the model sees what is transparent.
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(photo, 0, 0, canvas.width, canvas.height);
  showView("photo");
}

/**
 * @param {import("./classify.js").Answer} answer
 * @param {boolean} live Whether another frame follows at once.
 */
export function showAnswer(answer, live) {
  const { model, scores, unknown, by, ms, notice, failed = false, provisional = false } = answer;
  const best = Array.from(scores, (score, index) => ({ score, index }))
    .sort((a, b) => b.score - a.score)
    .slice(0, TOP)
    .map(({ score, index }) => ({
      score,
      label: model.description.labels?.[index] ?? `Class ${index}`,
      share: `${(100 * score).toFixed(1)}%`,
    }));
  // Scores share out the classes among themselves, and so say nothing of what is in none.
  text("labels").replaceChildren(...(unknown ? [copyOf("unknown")] : best.map(row)));
  document.body.dataset.by = by === "browser" ? by : "server";
  text("answer").ariaBusy = String(provisional);
  text("about").textContent = whoWorked(model, by);
  text("who").textContent = WHO[by];
  text("time").textContent = `${Math.round(ms)} ms`;
  showNotice(notice, failed);

  const [{ label, share }] = best;
  const [gist, at] = [`${unknown || label} ${by} ${notice}`, performance.now()];
  if (live && (gist === announced.gist || at < announced.at + ANNOUNCE_MS)) return;
  announced = { gist, at };
  const what = unknown ? "Unknown" : `${label}, ${share}`;
  text("announcement").textContent = `${what}. ${WHO[by]}. ${notice}`.trim();
}

/** @param {string} what */
export function showPending(what) {
  showNoAnswer(what);
  text("answer").ariaBusy = "true";
}

/** @param {unknown} error */
export function showError(error) {
  // WebAssembly also throws objects that have a message and are no Error.
  showNoAnswer("No answer", Object(error).message ?? String(error));
}

/** @param {string} state */
export function showNoAnswer(state, notice = "") {
  delete document.body.dataset.by;
  text("answer").ariaBusy = "false";
  text("about").textContent = idleHeader;
  text("who").textContent = state;
  text("time").textContent = text("labels").textContent = "";
  showNotice(notice, Boolean(notice));
  const words = notice ? `${state}. ${notice}` : state;
  if (words !== announced.gist) text("announcement").textContent = words;
  announced = { gist: words, at: -Infinity };
}

/**
 * @param {string} notice
 * @param {boolean} failed
 */
function showNotice(notice, failed) {
  text("notice").textContent = notice;
  text("notice").classList.toggle("failure", failed);
}

/** @param {string} id */
function copyOf(id) {
  return document.importNode(element(id, HTMLTemplateElement).content, true);
}

/** @param {{score: number, label: string, share: string}} entry */
function row({ score, label, share }) {
  const copy = copyOf("row");
  const [name, figure] = copy.querySelectorAll("span");
  name.textContent = name.title = label;
  figure.textContent = share;
  copy.querySelector("meter")?.setAttribute("value", String(score));
  return copy;
}

/**
 * @param {import("./model.js").Model} model
 * @param {keyof WHO} by
 */
function whoWorked({ name, description: { cost, point }, accelerator }, by) {
  const where = accelerator === "webgpu" ? "WebGPU" : "WebAssembly";
  return {
    browser: `${name}: ${Math.round(100 * cost)}% of the work, on ${where}`,
    server: `The server ran its own model, since ${name} was unsure`,
    split: `${name}: up to block ${point} on ${where}, and the rest on the server`,
  }[by];
}
