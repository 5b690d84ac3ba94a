/** Checks of the options that never reach the server, which checks all others. */

import { invalid, quoted } from "./errors.js";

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
