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
 * @property {boolean} live Whether another frame follows at once.
 * @property {AbortSignal} signal Cancels a photo's request to the server.
 */
/**
 * @typedef {object} Answer
 * @property {Model} model
 * @property {ArrayLike<number>} scores
 * @property {boolean} unknown Whether the frame is like none of the classes.
 * @property {"browser" | "server" | "split"} by
 * @property {number} ms
 * @property {string} notice
 * @property {boolean} [failed] Whether the notice says why the server gave no answer.
 * @property {boolean} [provisional] Whether the server is still being asked.
 */

/**
 * Yields the browser's answer at once and, if that is unsure or unknown, the server's after it.
 * A camera's frame gets one answer: the server's if that is at hand, and else the browser's.
 * @param {ImageBitmap} image
 * @param {Setup} setup
 * @returns {AsyncGenerator<Answer>}
 */
export async function* classify(image, setup) {
  const { whole, edge, server, margin, accelerator, live, signal } = setup;
  for (const model of [whole, edge]) await model?.compile(accelerator);
  const start = performance.now();
  const elapsed = () => performance.now() - start;
  /**
   * @param {import("./server.js").Question} question
   * @param {import("./server.js").Scene} scene
   */
  const ask = (question, scene) =>
    live ? server?.askBriefly(question, scene) : server?.ask(question, signal);
  let notice = "";
  if (edge) {
    const { fit, channels, labels, point, pruning, model_hash } = edge.description;
    const rgb = fitted(image, fit, channels);
    const [tensors, parameters] = [await edge.run(rgb), { point, model_hash, ...pruning }];
    const reply = await ask({ tensors, parameters, labels, classes: labels?.length }, { rgb });
    if (reply) return yield { ...reply, model: edge, by: "split", ms: elapsed(), notice };
    notice = server ? server.failure || "The server is slow." : "An edge half needs a server.";
  }
  if (!whole) throw new Error(`${notice} To answer without one, give the page a whole model too.`);

  const { fit, channels, labels, output_kind, threshold, model_hash } = whole.description;
  const rgb = fitted(image, fit, channels);
  const outputs = await whole.run(rgb);
  const scores = outputs.scores.data;
  const unknown = typeof threshold === "number" && outputs.distance.data[0] > threshold;
  /** @type {Answer} */
  const own = { model: whole, scores, unknown, by: "browser", ms: elapsed(), notice };
  // In float32 a lead rounds up to 1, where every frame is meant to go.
  const sure = !unknown && margin < 1 && lead(scores, output_kind) >= margin;
  if (edge || !server || sure) return yield { ...own, failed: Boolean(edge && server?.failure) };

  const waiting = { ...own, notice: "Unsure: asking the server…", provisional: true };
  if (!live) yield waiting;
  // Exact pixels: a lossy image would flip the very frames that are unsure.
  const asked = whole.description.server ?? { fit, channels };
  const sent = asked.fit === fit ? rgb : fitted(image, asked.fit, asked.channels);
  const data = asked.channels === 1 ? sent.filter((_, index) => index % 3 === 0) : sent;
  const tensors = { pixels: { shape: [1, ...asked.fit.size, asked.channels], data } };
  const question = { tensors, parameters: { model_hash }, labels, classes: scores.length };
  const guess = unknown ? -1 : scores.indexOf(Math.max(...scores));
  const reply = await ask(question, { rgb, guess });
  if (reply) {
    yield { ...own, ...reply, by: "server", ms: elapsed(), notice: "The browser was unsure." };
  } else {
    yield server.failure ? { ...own, notice: `Unsure. ${server.failure}`, failed: true } : waiting;
  }
}

/**
 * How far the scores are from another answer, from 0 to 1, as in keras_janus/core/task.py.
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
