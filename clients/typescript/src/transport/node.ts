/** A request over Node's own HTTP client. Its `fetch` copies each byte several times, which a large step feels. */

import type { IncomingMessage } from "node:http";
import { timerMs } from "../clock.js";
import { Download, type Outgoing, type Received } from "./messages.js";

const LEAST_BYTES = 1 << 16;

export function suitsNode({ body }: Outgoing): boolean {
  // A bundler may give a page a `process`, but not one with this function.
  const isNode = globalThis.process?.getBuiltinModule !== undefined;
  return isNode && body !== undefined && body.length >= LEAST_BYTES;
}

/** Node's modules are looked up rather than imported, so that browsers and bundlers never meet them. */
export function overNode({ method, url, headers, body, timeoutS, signal }: Outgoing): Promise<Received> {
  const http = process.getBuiltinModule(url.startsWith("https:") ? "node:https" : "node:http");
  return new Promise((resolve, reject) => {
    const request = http.request(url, { method, headers, signal, timeout: timerMs(timeoutS) });
    request.on("timeout", () => request.destroy(new Error("timed out")));
    request.on("error", reject);
    request.on("response", (response) => {
      read(response)
        .then(resolve, reject)
        // A refusal may come before the body has left, and the rest is then of no use.
        .finally(() => request.writableFinished || request.destroy());
    });
    request.end(body);
  });
}

async function read(response: IncomingMessage): Promise<Received> {
  const download = new Download(response.statusCode ?? 0, (name) => response.headers[name]?.toString());
  response.on("data", (piece) => download.add(piece));
  await process.getBuiltinModule("node:stream/promises").finished(response);
  const received = download.result();
  // Some gateways compress a reply although the request says not to.
  if (["gzip", "deflate"].includes(response.headers["content-encoding"] ?? "")) {
    received.body = new Uint8Array(process.getBuiltinModule("node:zlib").unzipSync(received.body));
  }
  return received;
}
