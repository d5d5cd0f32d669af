// Serves the page, LiteRT.js and the given portable files.

import { statSync } from "node:fs";
import { basename, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";

import express from "express";

const USAGE = "npm start -- MODEL.tflite [EDGE.tflite] [--server URL] [--host HOST] [--port PORT]";
const here = fileURLToPath(new URL(".", import.meta.url));

/** @param {unknown} error */
function fail(error) {
  console.error(`Error: ${error instanceof Error ? error.message : error}\nUsage: ${USAGE}`);
  process.exit(1);
}

function main() {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: {
      server: { type: "string", default: "" },
      host: { type: "string", default: "127.0.0.1" },
      port: { type: "string", default: "8080" },
    },
  });
  if (positionals.length < 1 || positionals.length > 2) {
    throw new Error(`Give a whole model, an edge half, or both. Received: [${positionals}]`);
  }
  // npm runs a script in the package's folder, and tells it where the user was.
  const paths = positionals.map((path) => resolve(process.env.INIT_CWD ?? ".", path));
  for (const path of paths) {
    if (!statSync(path, { throwIfNoEntry: false })?.isFile()) {
      throw new Error(`${path} is not a file. Make one with \`keras-janus tflite\`.`);
    }
  }

  const app = express();
  app.use((_request, response, next) => {
    // WebAssembly has threads only on an isolated page.
    response.set("Cross-Origin-Opener-Policy", "same-origin");
    response.set("Cross-Origin-Embedder-Policy", "require-corp");
    next();
  });
  app.use(express.static(resolve(here, "page")));
  for (const name of ["@litertjs", "fflate"]) {
    app.use(`/lib/${name}`, express.static(resolve(here, "node_modules", name)));
  }
  const models = paths.map((path, index) => {
    app.get(`/models/${index}`, (_request, response) => {
      response.sendFile(path, { dotfiles: "allow" });
    });
    return { name: basename(path), url: `models/${index}` };
  });
  app.get("/settings.json", (_request, response) => {
    response.json({ models, server: values.server });
  });
  const listener = app.listen(Number(values.port), values.host, (error) => {
    if (error) return fail(error);
    const { port } = /** @type {import("node:net").AddressInfo} */ (listener.address());
    console.log(`Open http://${values.host}:${port}`);
  });
}

try {
  main();
} catch (error) {
  fail(error);
}
