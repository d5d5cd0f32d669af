// A client of `keras-janus serve`. docs/server.md describes the requests.

const HEADER_LENGTH = "Inference-Header-Content-Length";
const TIMEOUT_MS = 5000;
const RETRY_MS = 2000;

/**
 * @typedef {object} Question
 * @property {import("./model.js").Tensors} tensors
 * @property {Record<string, string | number>} parameters
 * @property {number} [classes] How many scores must come back, if that is known.
 */

export class Server {
  /** Why the last request failed, or "" if it did not. */
  failure = "";
  #url;
  /** @type {Record<string, string>} */
  #headers;
  #name = "";
  #retryAt = 0;

  /**
   * @param {string} url
   * @param {string} token
   */
  constructor(url, token) {
    this.#url = url.replace(/\/+$/, "");
    this.#headers = token ? { Authorization: `Bearer ${token}` } : {};
  }

  /**
   * The scores, or null with the reason in `failure`.
   * @param {Question} question
   * @param {boolean} patient Whether to wait for a server whose last request failed. If not, it
   *   is tried now and then in the background, so that a dead one holds up no frame.
   * @param {AbortSignal} signal Cancels the request. That throws, and is no failure of the server.
   */
  async scores(question, patient, signal) {
    if (patient || !this.failure) return this.#attempt(question, signal);
    if (performance.now() >= this.#retryAt) {
      this.#retryAt = Infinity;
      void this.#attempt(question);
    }
    return null;
  }

  /**
   * @param {Question} question
   * @param {AbortSignal} [cancel]
   */
  async #attempt(question, cancel) {
    const timeout = AbortSignal.timeout(TIMEOUT_MS);
    const signal = cancel ? AbortSignal.any([cancel, timeout]) : timeout;
    try {
      const scores = await this.#infer(question, signal);
      this.failure = "";
      return scores;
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
      this.#retryAt = performance.now() + RETRY_MS;
      return null;
    }
  }

  /**
   * @param {Question} question
   * @param {AbortSignal} signal
   */
  async #infer({ tensors, parameters, classes }, signal) {
    this.#name ||= (await (await this.#fetch("/janus/v1/info", { signal })).json())?.name;
    if (typeof this.#name !== "string") throw new SyntaxError("The server names no model");
    const inputs = Object.entries(tensors).map(([name, { shape, data }]) => ({
      name,
      shape,
      datatype: data instanceof Uint8Array ? "UINT8" : "FP32",
      parameters: { binary_data_size: data.byteLength },
    }));
    const outputs = [{ name: "scores", parameters: { binary_data: true } }];
    const head = new Blob([JSON.stringify({ inputs, outputs, parameters })]);
    const values = Object.values(tensors).map(({ data }) => /** @type {BlobPart} */ (data));
    const response = await this.#fetch(`/v2/models/${encodeURIComponent(this.#name)}/infer`, {
      method: "POST",
      headers: { [HEADER_LENGTH]: String(head.size) },
      body: new Blob([head, ...values]),
      signal,
    });
    const body = await response.arrayBuffer();
    return readScores(body, Number(response.headers.get(HEADER_LENGTH)), classes);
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
    const { error } = await response.json().catch(() => ({}));
    throw new Error(`The server refused: ${error ?? `status ${response.status}`}`);
  }
}

/**
 * A proxy or a login page answers with status 200 too, so a reply must prove to be scores.
 * @param {ArrayBuffer} body JSON, then the values.
 * @param {number} headLength
 * @param {number} [classes]
 */
function readScores(body, headLength, classes) {
  const output = JSON.parse(new TextDecoder().decode(body.slice(0, headLength)))?.outputs?.[0];
  const [values, count] = [body.slice(headLength), output?.shape?.[1]];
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
  return scores;
}
