// A client of `keras-janus serve`. keras_janus/cloud/PROTOCOL.md describes the requests.

const HEADER_LENGTH = "Inference-Header-Content-Length";
const TIMEOUT_MS = 5000;
const RETRY_MS = 2000;
/** How long a camera's frame waits for the server, before the browser's answer is shown. */
const PATIENCE_MS = 200;
/** How long after its frame a reply still counts, though the picture has moved. */
const FRESH_MS = 1000;
/** A picture is still if under this share of its values have changed by more than noise. */
const [STILL_SHARE, NOISE] = [0.02, 24];
const LONGEST_REASON = 300;

/**
 * @typedef {object} Question
 * @property {import("./model.js").Tensors} tensors
 * @property {{model_hash: string} & Record<string, string | number>} parameters
 * @property {string[] | null} labels The file's, which must be the server's too.
 * @property {number} [classes] How many scores must come back, if that is known.
 */
/** @typedef {{scores: Float32Array, unknown: boolean}} Reply */
/** @typedef {{rgb: Uint8Array, guess?: number}} Scene A frame, and the browser's class for it. */

export class Server {
  /** Why the last request failed, or "" if it did not. */
  failure = "";
  #url;
  /** @type {Record<string, string>} */
  #headers;
  #name = "";
  /** When the camera may send its next frame. One is under way at a time. */
  #nextAt = 0;
  /** @type {{reply: Reply | null, scene: Scene, at: number} | undefined} */
  #latest;

  /**
   * @param {string} url
   * @param {string} token
   */
  constructor(url, token) {
    this.#url = url.replace(/\/+$/, "");
    this.#headers = token ? { Authorization: `Bearer ${token}` } : {};
  }

  /**
   * The reply, or null with the reason in `failure`.
   * @param {Question} question
   * @param {AbortSignal} [cancel] That throws, and is no failure of the server.
   */
  async ask(question, cancel) {
    const timeout = AbortSignal.timeout(TIMEOUT_MS);
    const signal = cancel ? AbortSignal.any([cancel, timeout]) : timeout;
    try {
      const reply = await this.#infer(question, signal);
      this.failure = "";
      return reply;
    } catch (error) {
      cancel?.throwIfAborted();
      const { name, message } = /** @type {Error} */ (error);
      /** @type {Record<string, string>} */
      const causes = {
        TimeoutError: `${this.#url} gave no answer in ${TIMEOUT_MS / 1000} s.`,
        SyntaxError: `${this.#url} does not answer as \`keras-janus serve\` does.`,
        // A browser does not tell a page which of the two it was.
        TypeError: `${this.#url} is out of reach, or lacks --cors-origin ${location.origin}.`,
      };
      this.failure = causes[timeout.aborted ? "TimeoutError" : name] ?? message;
      this.#name = "";
      return null;
    }
  }

  /**
   * For a camera, which a slow or dead server must not hold up: the latest reply, if that is about
   * what the camera shows now. A request that takes long goes on in the background.
   * @param {Question} question
   * @param {Scene} scene
   */
  async askBriefly(question, scene) {
    const at = performance.now();
    if (at >= this.#nextAt) {
      this.#nextAt = Infinity;
      const replied = this.ask(question).then((reply) => {
        this.#latest = { reply, scene, at };
        this.#nextAt = reply ? 0 : performance.now() + RETRY_MS;
      });
      const patience = this.failure ? 0 : PATIENCE_MS;
      await Promise.race([replied, new Promise((done) => setTimeout(done, patience))]);
    }
    const latest = this.#latest;
    if (!latest) return null;
    const fresh = at - latest.at < FRESH_MS && latest.scene.guess === scene.guess;
    return fresh || isStill(latest.scene.rgb, scene.rgb) ? latest.reply : null;
  }

  /**
   * @param {Question} question
   * @param {AbortSignal} signal
   * @returns {Promise<Reply>}
   */
  async #infer({ tensors, parameters, labels, classes }, signal) {
    this.#name ||= (await (await this.#fetch("/janus/v1/info", { signal })).json())?.name;
    if (typeof this.#name !== "string") throw new SyntaxError("The server names no model");
    const route = `/v2/models/${encodeURIComponent(this.#name)}/versions/${parameters.model_hash}`;
    // Asked each time, since a server takes new lessons while it runs.
    const { names, places } = compare(await (await this.#fetch(route, { signal })).json(), labels);
    const inputs = Object.entries(tensors).map(([name, { shape, data }]) => ({
      name,
      shape,
      datatype: data instanceof Uint8Array ? "UINT8" : "FP32",
      parameters: { binary_data_size: data.byteLength },
    }));
    const outputs = names.map((name) => ({ name, parameters: { binary_data: name === "scores" } }));
    const head = new Blob([JSON.stringify({ inputs, outputs, parameters })]);
    const values = Object.values(tensors).map(({ data }) => /** @type {BlobPart} */ (data));
    const response = await this.#fetch(`${route}/infer`, {
      method: "POST",
      headers: { [HEADER_LENGTH]: String(head.size) },
      body: new Blob([head, ...values]),
      signal,
    });
    const headLength = Number(response.headers.get(HEADER_LENGTH));
    const { scores, unknown } = readReply(await response.arrayBuffer(), headLength, classes);
    return { scores: places ? Float32Array.from(places, (x) => scores[x]) : scores, unknown };
  }

  /**
   * @param {string} route
   * @param {RequestInit} request
   */
  async #fetch(route, request) {
    if (!/^https?:\/\/./i.test(this.#url)) {
      throw new Error(`The server's address must start with http:// or https://: ${this.#url}`);
    }
    const headers = { ...this.#headers, ...request.headers };
    const response = await fetch(this.#url + route, { ...request, headers });
    if (response.ok) return response;
    // Our server's `error` is a sentence. A proxy's may be anything, or missing.
    const body = await response.json().catch(() => null);
    const reason = [body?.error, body?.error?.message, body?.message, body?.detail].find(
      (x) => x && typeof x === "string",
    );
    const told = reason ? `: ${reason.slice(0, LONGEST_REASON)}` : ".";
    throw new Error(`The server refused, with status ${response.status}${told}`);
  }
}

/**
 * The outputs to ask for and, if the server has lessons, the place there of each of `labels`.
 * Without lessons it has its model's own classes, which the hash and their count vouch for.
 * @param {{outputs?: {name: string}[], parameters?: {labels?: string[]}} | null} metadata
 * @param {string[] | null} labels
 */
function compare(metadata, labels) {
  if (!Array.isArray(metadata?.outputs)) throw new SyntaxError("The server lists no outputs");
  const offered = metadata.outputs.map(({ name }) => name);
  const names = ["scores", "unknown"].filter((name) => offered.includes(name));
  const theirs = names.includes("scores") ? metadata.parameters?.labels : [];
  if (!theirs || !labels || JSON.stringify(theirs) === JSON.stringify(labels)) return { names };
  const lacked = labels.find((label) => !theirs.includes(label));
  const extra = theirs.find((label) => !labels.includes(label));
  if (lacked === undefined && extra === undefined) {
    return { names, places: labels.map((label) => theirs.indexOf(label)) };
  }
  throw new Error(
    "The server must have this file's classes: write the file again from the bundle that it " +
      `serves. Received: a server ${lacked ? `without "${lacked}"` : `with "${extra}"`}`,
  );
}

/**
 * A proxy or a login page answers with status 200 too, so a reply must prove to be scores.
 * @param {ArrayBuffer} body JSON, then the values.
 * @param {number} headLength
 * @param {number} [classes]
 * @returns {Reply}
 */
function readReply(body, headLength, classes) {
  const outputs = JSON.parse(new TextDecoder().decode(body.slice(0, headLength)))?.outputs;
  const [output, values] = [outputs?.[0], body.slice(headLength)];
  const count = output?.shape?.[1];
  const described = output?.name === "scores" && output.datatype === "FP32" && count > 0;
  if (!described || values.byteLength !== 4 * count) throw new SyntaxError("No scores came back");
  if (count !== (classes ?? count)) {
    throw new Error(`The server must give ${classes} scores. Received: ${count}`);
  }
  const scores = new Float32Array(values);
  const stray = scores.find((score) => !(score >= 0 && score <= 1));
  if (stray !== undefined) {
    throw new Error(`The server's scores must be from 0 to 1. Received: ${stray}`);
  }
  return { scores, unknown: Boolean(outputs[1]?.data?.[0]) };
}

/**
 * @param {Uint8Array} before
 * @param {Uint8Array} now
 */
function isStill(before, now) {
  const changed = now.reduce((sum, x, i) => sum + Number(Math.abs(x - before[i]) > NOISE), 0);
  return changed < STILL_SHARE * now.length;
}
