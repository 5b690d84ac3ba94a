/** Checks of the arguments that the server cannot check, because they never reach it as given. */

import { invalid, kindOf, quoted } from "./errors.js";

export function refuseUnknown(rest: object, known: string): void {
  const [unknown] = Object.keys(rest);
  if (unknown !== undefined) {
    throw invalid(`there is no option ${quoted(unknown)}; the options are ${known}`);
  }
}

export function requireNotNegative(name: string, value: number): void {
  if (typeof value !== "number" || !(value >= 0)) {
    throw invalid(`${name} is a number from 0 up, not ${value}`);
  }
}

export function requireHeaderText(what: string, text: string): void {
  if (typeof text !== "string" || !/^[ -~]+$/.test(text)) {
    throw invalid(`${what} is one or more printable ASCII characters`);
  }
}

export function requireBytes(what: string, bytes: Uint8Array): void {
  if (kindOf(bytes) !== "Uint8Array") {
    throw invalid(`${what} is given as its bytes, in a Uint8Array; got ${kindOf(bytes)}`);
  }
}
