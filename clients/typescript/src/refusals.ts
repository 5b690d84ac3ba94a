/** What an answer that is no success means. It may be the server's, or that of a gateway before it. */

import { jsonOf, textOf } from "./bodies.js";
import { GradwireError, quoted } from "./errors.js";
import type { Fields } from "./json.js";
import type { Received } from "./transport/messages.js";

const TRY_AGAIN = [408, 429, 502, 503, 504];
const GATEWAY_CODES: Record<number, string> = { 401: "unauthorized", 403: "forbidden", 413: "too_large" };

export function isTemporary({ status }: Received): boolean {
  return TRY_AGAIN.includes(status);
}

export function refusalIn(received: Received, url: string): GradwireError {
  return problemIn(received) ?? gatewayRefusal(received, url);
}

function problemIn(received: Received): GradwireError | undefined {
  if (received.mediaType !== "application/problem+json") {
    return undefined;
  }
  try {
    const problem = jsonOf<Fields>(received);
    const { code, detail } = problem;
    const isOurs = typeof code === "string" && typeof detail === "string";
    return isOurs ? new GradwireError(code, detail, problem) : undefined;
  } catch {
    return undefined; // A gateway may send anything under this media type.
  }
}

/** A gateway's 404 or 409 says nothing about a session, so it does not get the API's code. */
function gatewayRefusal(received: Received, url: string): GradwireError {
  const { status } = received;
  const code = isTemporary(received) ? "unavailable" : (GATEWAY_CODES[status] ?? "internal");
  const message = `${url} answered ${status}, and not as gradwire would: ${quoted(textOf(received))}`;
  return new GradwireError(code, message, { status });
}
