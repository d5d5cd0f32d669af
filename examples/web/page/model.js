// A portable file on LiteRT.js.

import { Tensor, loadAndCompile, loadLiteRt, supportsFeature } from "@litertjs/core";
import { strFromU8, unzipSync } from "fflate";

/**
 * The parts of the file's keras_janus.json that the page reads.
 * keras_janus/export/PORTABLE.md has them all.
 * @typedef {object} Description
 * @property {number} version
 * @property {string} model_hash
 * @property {number} point
 * @property {number} num_layers
 * @property {number} cost
 * @property {Record<string, number>} pruning
 * @property {"softmax" | "sigmoid" | "embedding"} output_kind
 * @property {number} channels
 * @property {import("./pixels.js").Fit} fit
 * @property {{fit: import("./pixels.js").Fit, channels: number}} [server] Of another model.
 * @property {string[] | null} labels
 * @property {number | null} [threshold] The distance beyond which a frame is unknown.
 * @property {number} [margin] The lead under which the bundle's cascade asks its large model.
 */
/** @typedef {Record<string, {shape: number[], data: Float32Array | Uint8Array}>} Tensors */
/** @typedef {"wasm" | "webgpu"} Accelerator */

/** Loads LiteRT.js, and says whether it found a GPU. */
export async function startRuntime() {
  const threads = crossOriginIsolated && (await supportsFeature("relaxedSimd"));
  const runtime = await loadLiteRt("lib/@litertjs/core/wasm/", { threads });
  return runtime.getWebGpuDevice() !== null;
}

export class Model {
  /** @type {import("@litertjs/core").CompiledModel | undefined} */
  #compiled;
  /** @type {Accelerator | undefined} */
  #wanted;
  #bytes;

  /** @param {{name: string, url: string}} file */
  static async fetch({ name, url }) {
    const response = await fetch(url);
    if (!response.ok) throw new Error(`Cannot fetch ${name}: status ${response.status}`);
    return new Model(name, new Uint8Array(await response.arrayBuffer()));
  }

  /**
   * @param {string} name
   * @param {Uint8Array} bytes
   */
  constructor(name, bytes) {
    this.name = name;
    this.description = readDescription(name, bytes);
    this.whole = this.description.point > this.description.num_layers;
    this.#bytes = bytes;
  }

  /** Where it runs. LiteRT.js falls back on the CPU if the GPU cannot take every operator. */
  get accelerator() {
    return this.#compiled?.options.accelerator;
  }

  /** @param {Accelerator} accelerator */
  async compile(accelerator) {
    if (accelerator === this.#wanted) return;
    this.#compiled?.delete();
    this.#compiled = this.#wanted = undefined;
    this.#compiled = await loadAndCompile(this.#bytes, { accelerator });
    this.#wanted = accelerator;
  }

  /**
   * @param {Uint8Array} rgb
   * @returns {Promise<Tensors>}
   */
  async run(rgb) {
    if (!this.#compiled) throw new Error(`${this.name} is not compiled`);
    const pixels = new Tensor(new Float32Array(rgb), [1, ...this.description.fit.size, 3]);
    const outputs = await this.#compiled.run({ pixels }).finally(() => pixels.delete());
    /** @type {Tensors} */
    const tensors = {};
    for (const [name, tensor] of Object.entries(outputs)) {
      const shape = [...tensor.type.layout.dimensions];
      tensors[name] = { shape, data: new Float32Array(await tensor.data()) };
      tensor.delete();
    }
    return tensors;
  }
}

/**
 * @param {string} name
 * @param {Uint8Array} bytes
 * @returns {Description}
 */
function readDescription(name, bytes) {
  let description;
  try {
    description = JSON.parse(strFromU8(unzipSync(bytes)["keras_janus.json"]));
  } catch (cause) {
    throw new Error(`${name} is cut short, or was not written by \`keras-janus tflite\``, { cause });
  }
  if (description.version !== 1) {
    throw new Error(`${name} has format version ${description.version}, and this page reads 1`);
  }
  if (description.output_kind === "embedding") {
    throw new Error(`${name} gives an embedding, and this page needs a classifier`);
  }
  return description;
}
