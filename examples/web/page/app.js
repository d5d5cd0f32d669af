// The page's controls.

import { frames } from "./camera.js";
import { classify } from "./classify.js";
import * as display from "./display.js";
import { element, input, text } from "./elements.js";
import { Model, startRuntime } from "./model.js";
import { Refusal, readPhoto } from "./photo.js";
import { Server } from "./server.js";

const mode = element("mode", HTMLSelectElement);
const accelerator = element("accelerator", HTMLSelectElement);

/** @type {Server | undefined} */
let server;
/** @type {ImageBitmap | undefined} */
let photo;
let filming = false;
/** Aborted when another photo or the camera takes the picture's place. */
let source = new AbortController();
/** Aborted when the answer that is being worked on is no longer wanted. */
let work = new AbortController();
/** A model runs one frame at a time. */
let queue = Promise.resolve();

/**
 * @param {ImageBitmap} image
 * @param {boolean} live Whether another frame follows at once.
 */
function answer(image, live) {
  work.abort();
  const { signal } = (work = new AbortController());
  if (!live) display.showPending("Working…");
  queue = queue.then(async () => {
    try {
      const models = await loaded;
      // The model holds up the page, so let that be drawn first.
      if (!live) await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
      signal.throwIfAborted();
      const setup = {
        whole: models.find((model) => model.whole),
        edge: models.find((model) => !model.whole && mode.value === "edge"),
        server,
        margin: input("margin").valueAsNumber / 100,
        accelerator: /** @type {import("./model.js").Accelerator} */ (accelerator.value),
        live,
        signal,
      };
      for await (const found of classify(image, setup)) {
        signal.throwIfAborted();
        display.showAnswer(found, live);
      }
    } catch (error) {
      if (!signal.aborted) display.showError(error);
    }
  });
  return queue;
}

/**
 * Drops the picture and all work on it. The signal tells when its successor is dropped in turn.
 * @param {"hint" | "video"} view
 */
function changeSource(view) {
  source.abort();
  work.abort();
  source = new AbortController();
  photo = undefined;
  filming = view === "video";
  text("camera").textContent = filming ? "Stop the camera" : "Start the camera";
  display.showView(view);
  return source.signal;
}

/** @param {File | undefined} file */
async function openPhoto(file) {
  if (!file) return;
  const signal = changeSource("hint");
  display.showPending("Working…");
  const image = await readPhoto(file).catch((error) => {
    const cause = error instanceof Refusal ? `: ${error.message}` : " as an image.";
    if (!signal.aborted) display.showError(`This browser cannot read ${file.name}${cause}`);
  });
  if (signal.aborted || !image) return;
  photo = image;
  display.showPhoto(photo);
  await answer(photo, false);
}

async function runCamera() {
  const signal = changeSource("video");
  display.showPending("Starting the camera…");
  try {
    for await (const frame of frames(element("video", HTMLVideoElement), signal)) {
      await answer(frame, true);
    }
  } catch (error) {
    if (signal.aborted) return;
    changeSource("hint");
    display.showError(`No camera. ${Object(error).message}`);
  }
}

function stopCamera() {
  changeSource("hint");
  display.showNoAnswer("The camera is off");
}

function readSettings() {
  const url = input("server").value.trim();
  server = url ? new Server(url, input("token").value.trim()) : undefined;
  showMargin();
}

function showMargin() {
  text("margin-shown").textContent = `${Number(input("margin").valueAsNumber.toFixed(1))}%`;
}

async function loadModels() {
  /** @type {{models: {name: string, url: string}[], server: string}} */
  const settings = await (await fetch("settings.json")).json();
  const [gpu, models] = await Promise.all([
    startRuntime(),
    Promise.all(settings.models.map(Model.fetch)),
  ]);
  const names = models.map((model) => model.name).join(" and ");
  if (models[0].whole === models[1]?.whole) {
    throw new Error(`${names} are of one kind. Give one whole model and one edge half.`);
  }
  for (const option of mode.options) {
    option.disabled = !models.some((model) => model.whole === (option.value === "whole"));
  }
  mode.value = models[0].whole ? "whole" : "edge";
  accelerator.options[0].disabled = !gpu;
  accelerator.value = gpu ? "webgpu" : "wasm";
  input("server").value = settings.server;
  const margin = models.find((model) => model.whole)?.description.margin;
  if (margin !== undefined) input("margin").valueAsNumber = 100 * margin;
  readSettings();
  display.showModels(`Loaded ${names}`);
  element("settings", HTMLFieldSetElement).disabled = false;
  return models;
}

const loaded = loadModels();
loaded.catch((error) => {
  display.showModels("The model did not load.");
  display.showError(error);
});

text("settings").addEventListener("change", () => {
  readSettings();
  work.abort();
  if (photo) void answer(photo, false);
});
text("margin").addEventListener("input", showMargin);
text("choose").addEventListener("click", () => input("file").click());
text("file").addEventListener("change", () => {
  void openPhoto(input("file").files?.[0]);
  input("file").value = "";
});
text("camera").addEventListener("click", ({ detail: clicks }) => {
  if (clicks > 1) return; // A double click counts once.
  if (filming) stopCamera();
  else void runCamera();
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  const file = event.dataTransfer?.files[0];
  if (!file && event.target instanceof HTMLInputElement) return; // Such as the server's address.
  event.preventDefault();
  if (file) return void openPhoto(file);
  // Few sites let another site's page read their pictures.
  changeSource("hint");
  display.showError("That is a link or text, not a file. Save the picture, and drop its file.");
});
element("sources", HTMLFieldSetElement).disabled = false;
