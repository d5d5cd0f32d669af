// The page's controls, and showing an answer.

import { classify } from "./classify.js";
import { Model, startRuntime } from "./model.js";
import { Server } from "./server.js";

const TOP = 5;
const WHO = {
  browser: "Answered in the browser",
  server: "Answered by the server",
  split: "Started here, finished by the server",
};

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 */
function element(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`The page lacks #${id}`);
  return found;
}

const text = (/** @type {string} */ id) => element(id, HTMLElement);
const input = (/** @type {string} */ id) => element(id, HTMLInputElement);
const video = element("video", HTMLVideoElement);
const canvas = element("photo", HTMLCanvasElement);
const mode = element("mode", HTMLSelectElement);
const accelerator = element("accelerator", HTMLSelectElement);

/** @type {Model[]} */
let models = [];
/** @type {Server | undefined} */
let server;
/** @type {ImageBitmap | undefined} */
let photo;
/** Rises with each change of picture or setting, so that an outdated answer is not shown. */
let turn = 0;
/** A model runs one frame at a time. */
let queue = Promise.resolve();

/** @param {import("./classify.js").Answer} answer */
function show({ model, scores, by, ms, notice }) {
  const { labels, cost } = model.description;
  const best = Array.from(scores, (score, index) => ({ score, index }));
  const rows = best.sort((a, b) => b.score - a.score).slice(0, TOP);
  text("labels").replaceChildren(
    ...rows.map(({ score, index }) => {
      const row = document.importNode(element("row", HTMLTemplateElement).content, true);
      const [label, share] = row.querySelectorAll("span");
      label.textContent = label.title = labels?.[index] ?? `Class ${index}`;
      share.textContent = `${(100 * score).toFixed(1)}%`;
      row.querySelector("meter")?.setAttribute("value", String(score));
      return row;
    }),
  );
  const where = model.accelerator === "webgpu" ? "WebGPU" : "WebAssembly";
  document.body.dataset.by = by === "browser" ? by : "server";
  text("about").textContent = `${model.name}: ${Math.round(100 * cost)}% of the work, on ${where}`;
  text("who").textContent = WHO[by];
  text("time").textContent = `${Math.round(ms)} ms`;
  text("notice").textContent = notice;
}

/** @param {unknown} error */
function showError(error) {
  delete document.body.dataset.by;
  text("who").textContent = "No answer";
  text("time").textContent = text("labels").textContent = "";
  // WebAssembly also throws objects that have a message and are no Error.
  text("notice").textContent = Object(error).message ?? String(error);
}

/**
 * @param {ImageBitmap} image
 * @param {boolean} live Whether another frame follows at once.
 */
function answer(image, live) {
  const mine = ++turn;
  queue = queue.then(async () => {
    if (mine !== turn) return;
    const setup = {
      whole: models.find((model) => model.whole),
      edge: models.find((model) => !model.whole && mode.value === "edge"),
      server,
      margin: input("margin").valueAsNumber / 100,
      accelerator: /** @type {import("./model.js").Accelerator} */ (accelerator.value),
      patient: !live,
    };
    try {
      for await (const found of classify(image, setup)) {
        if (mine === turn && !(live && found.provisional)) show(found);
      }
    } catch (error) {
      if (mine === turn) showError(error);
    }
  });
  return queue;
}

/** @param {HTMLElement} shown */
function view(shown) {
  for (const child of [text("hint"), canvas, video]) child.hidden = child !== shown;
}

/** @param {File | undefined} file */
async function openPhoto(file) {
  if (!file || !models.length) return;
  stopCamera();
  const mine = ++turn;
  const image = await createImageBitmap(file).catch(() => undefined);
  if (mine !== turn) return;
  photo = image;
  view(photo ? canvas : text("hint"));
  if (!photo) return showError(`This browser cannot read ${file.name} as an image.`);
  const shrink = Math.min(1, 1024 / Math.max(photo.width, photo.height));
  canvas.width = Math.ceil(photo.width * shrink);
  canvas.height = Math.ceil(photo.height * shrink);
  canvas.getContext("2d")?.drawImage(photo, 0, 0, canvas.width, canvas.height);
  await answer(photo, false);
}

async function runCamera() {
  if (!isSecureContext) throw new Error("A browser gives the camera only to https or localhost.");
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  stopCamera();
  photo = undefined;
  video.srcObject = stream;
  text("camera").textContent = "Stop the camera";
  view(video);
  await video.play();
  while (video.srcObject === stream && stream.active) {
    const frame = await createImageBitmap(video);
    await answer(frame, true);
    frame.close();
    await new Promise(requestAnimationFrame);
  }
  if (video.srcObject === stream) throw new Error("The camera stopped.");
}

function stopCamera() {
  if (!(video.srcObject instanceof MediaStream)) return;
  for (const track of video.srcObject.getTracks()) track.stop();
  video.srcObject = null;
  text("camera").textContent = "Start the camera";
  view(text("hint"));
}

function applySettings() {
  const url = input("server").value.trim();
  server = url ? new Server(url, input("token").value.trim()) : undefined;
  showMargin();
  if (photo) void answer(photo, false);
}

function showMargin() {
  text("margin-shown").textContent = `${input("margin").value}%`;
}

async function start() {
  /** @type {{models: {name: string, url: string}[], server: string}} */
  const settings = await (await fetch("settings.json")).json();
  const [gpu, files] = await Promise.all([
    startRuntime(),
    Promise.all(settings.models.map(Model.fetch)),
  ]);
  const names = files.map((model) => model.name).join(" and ");
  if (files[0].whole === files[1]?.whole) {
    throw new Error(`${names} are of one kind. Give one whole model and one edge half.`);
  }
  models = files;
  for (const option of mode.options) {
    option.disabled = !models.some((model) => model.whole === (option.value === "whole"));
  }
  mode.value = models[0].whole ? "whole" : "edge";
  accelerator.options[0].disabled = !gpu;
  accelerator.value = gpu ? "webgpu" : "wasm";
  input("server").value = settings.server;
  applySettings();
  text("about").textContent = `Loaded ${names}`;
  for (const id of ["sources", "settings"]) element(id, HTMLFieldSetElement).disabled = false;
}

text("settings").addEventListener("change", applySettings);
text("margin").addEventListener("input", showMargin);
text("choose").addEventListener("click", () => input("file").click());
text("file").addEventListener("change", () => {
  void openPhoto(input("file").files?.[0]);
  input("file").value = "";
});
text("camera").addEventListener("click", () => {
  if (video.srcObject) return stopCamera();
  runCamera().catch((error) => {
    stopCamera();
    showError(`No camera. ${error.message}`);
  });
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  void openPhoto(event.dataTransfer?.files[0]);
});
start().catch((error) => {
  text("about").textContent = "The model did not load.";
  showError(error);
});
