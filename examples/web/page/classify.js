// Who answers a frame: the browser, the server, or the two together.

import { fitted } from "./pixels.js";

/** @typedef {import("./model.js").Model} Model */
/**
 * @typedef {object} Setup
 * @property {Model} [whole]
 * @property {Model} [edge] Given if the frame is to be split.
 * @property {import("./server.js").Server} [server]
 * @property {number} margin A frame whose best label leads by less is unsure.
 * @property {import("./model.js").Accelerator} accelerator
 * @property {boolean} patient See `Server.scores`.
 * @property {AbortSignal} signal Cancels a request to the server.
 */
/**
 * @typedef {object} Answer
 * @property {Model} model
 * @property {ArrayLike<number>} scores
 * @property {"browser" | "server" | "split"} by
 * @property {number} ms
 * @property {string} notice
 * @property {boolean} [provisional] Whether the server is still being asked.
 */

/**
 * Yields the browser's answer at once and, if that is unsure, the server's after it.
 * @param {ImageBitmap} image
 * @param {Setup} setup
 * @returns {AsyncGenerator<Answer>}
 */
export async function* classify(image, setup) {
  const { whole, edge, server, margin, accelerator, patient, signal } = setup;
  for (const model of [whole, edge]) await model?.compile(accelerator);
  const start = performance.now();
  const elapsed = () => performance.now() - start;
  let notice = "";
  if (edge) {
    const { fit, channels, labels, point, pruning, model_hash } = edge.description;
    const tensors = await edge.run(fitted(image, fit, channels));
    const parameters = { point, model_hash, ...pruning };
    const question = { tensors, parameters, classes: labels?.length };
    const scores = await server?.scores(question, patient, signal);
    if (scores) return yield { model: edge, scores, by: "split", ms: elapsed(), notice };
    notice = server?.failure ?? "An edge half needs a server.";
  }
  if (!whole) throw new Error(`${notice} To answer without one, give the page a whole model too.`);

  const { fit, channels, output_kind, model_hash } = whole.description;
  const rgb = fitted(image, fit, channels);
  const scores = (await whole.run(rgb)).scores.data;
  /** @type {Answer} */
  const own = { model: whole, scores, by: "browser", ms: elapsed(), notice };
  if (edge || !server || lead(scores, output_kind) >= margin) return yield own;

  yield { ...own, notice: "Unsure: asking the server…", provisional: true };
  // Exact pixels: a lossy image would flip the very frames that are unsure.
  const asked = whole.description.server ?? { fit, channels };
  const sent = asked.fit === fit ? rgb : fitted(image, asked.fit, asked.channels);
  const data = asked.channels === 1 ? sent.filter((_, index) => index % 3 === 0) : sent;
  const tensors = { pixels: { shape: [1, ...asked.fit.size, asked.channels], data } };
  const question = { tensors, parameters: { model_hash }, classes: scores.length };
  const better = await server.scores(question, patient, signal);
  yield better
    ? { ...own, scores: better, by: "server", ms: elapsed(), notice: "The browser was unsure." }
    : { ...own, notice: `Unsure. ${server.failure}` };
}

/**
 * How far the scores are from another answer, from 0 to 1, as in keras_janus/core/outputs.py.
 * @param {ArrayLike<number>} scores
 * @param {string} kind
 */
export function lead(scores, kind) {
  const ranked = Array.from(scores).sort((a, b) => b - a);
  const [best, second = 0] = ranked;
  if (kind === "softmax") return best - second;
  const gap = best ? 1 - second / best : 1;
  return ranked.reduce((least, score) => Math.min(least, Math.abs(2 * score - 1)), gap);
}
