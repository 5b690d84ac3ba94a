/** The real server that `GRADWIRE_URL` names, and a gateway to put before it. */

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage, request, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { buffer } from "node:stream/consumers";
import type { TestContext } from "node:test";
import * as fc from "fast-check";
import { Client, floats, type Session, type Settings, type Tensors } from "gradwire";

assert(process.env.GRADWIRE_URL, "set GRADWIRE_URL to a server that the tests may fill with sessions");
fc.configureGlobal({ seed: 1 });

export const client = new Client();

/** A session whose w starts at [1, 2], and falls by each gradient. */
export function make(settings: Settings = {}): Promise<Session> {
  return client.create(randomUUID(), {
    optimizer: { name: "sgd", lr: 1 },
    parameters: { w: [1, 2] },
    ...settings,
  });
}

export function values(reply: { parameters: Tensors }, name = "w"): number[] {
  return [...floats(reply.parameters, name)];
}

export interface Passing {
  /** Counts the gateway's requests, from 0. */
  index: number;
  incoming: IncomingMessage;
  response: ServerResponse;
  /** Sends the request to the server, and gives its answer. */
  forward(): Promise<{ answer: IncomingMessage; body: Buffer }>;
  /** Does what a sound gateway would. */
  pass(): Promise<void>;
}

/** The address of a gateway that treats each request as `handle` says, until the test ends. */
export async function gateway(test: TestContext, handle: (passing: Passing) => unknown): Promise<string> {
  let count = 0;
  const server = createServer(async (incoming, response) => {
    const index = count++;
    const sent = await buffer(incoming).catch(() => undefined);
    if (sent === undefined) {
      return; // The client gave up within its upload.
    }
    const forward = async () => {
      const { method, headers } = incoming;
      const onward = request(client.url + incoming.url, { method, headers, agent: false }).end(sent);
      const [answer] = (await once(onward, "response")) as [IncomingMessage];
      return { answer, body: await buffer(answer) };
    };
    const pass = async () => {
      const { answer, body } = await forward();
      response.writeHead(answer.statusCode ?? 502, answer.headers).end(body);
    };
    await handle({ index, incoming, response, forward, pass });
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  test.after(() => {
    server.close();
    server.closeAllConnections();
  });
  return `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
}
