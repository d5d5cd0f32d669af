// A client of `keras-janus serve`. docs/server.md describes the requests.

const HEADER_LENGTH = "Inference-Header-Content-Length";
const TIMEOUT_MS = 5000;
const RETRY_MS = 2000;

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
   * @param {import("./model.js").Tensors} tensors
   * @param {Record<string, string | number>} parameters
   * @param {boolean} patient Whether to wait for a server whose last request failed. If not, it
   *   is tried now and then in the background, so that a dead one holds up no frame.
   */
  async scores(tensors, parameters, patient) {
    if (patient || !this.failure) return this.#attempt(tensors, parameters);
    if (performance.now() >= this.#retryAt) {
      this.#retryAt = Infinity;
      void this.#attempt(tensors, parameters);
    }
    return null;
  }

  /**
   * @param {import("./model.js").Tensors} tensors
   * @param {Record<string, string | number>} parameters
   */
  async #attempt(tensors, parameters) {
    try {
      const scores = await this.#infer(tensors, parameters);
      this.failure = "";
      return scores;
    } catch (error) {
      const { name, message } = /** @type {Error} */ (error);
      /** @type {Record<string, string>} */
      const causes = {
        TimeoutError: `${this.#url} gave no answer in ${TIMEOUT_MS / 1000} s.`,
        // A browser does not tell a page which of the two it was.
        TypeError: `${this.#url} is out of reach, or lacks --cors-origin ${location.origin}.`,
      };
      this.failure = causes[name] ?? message;
      this.#name = "";
      this.#retryAt = performance.now() + RETRY_MS;
      return null;
    }
  }

  /**
   * @param {import("./model.js").Tensors} tensors
   * @param {Record<string, string | number>} parameters
   */
  async #infer(tensors, parameters) {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    this.#name ||= (await (await this.#fetch("/janus/v1/info", { signal })).json()).name;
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
    return new Float32Array(body.slice(Number(response.headers.get(HEADER_LENGTH))));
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
