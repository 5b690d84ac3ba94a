/** The JSON of a request's fields. `JSON.stringify` alone turns NaN into null, which turns a setting off. */

import { invalid, kindOf } from "./errors.js";

export type Fields = Record<string, unknown>;

export function stringify(fields: Fields): string {
  return JSON.stringify(plain(fields, ""));
}

/** `path` is the value's place among the fields, as in "optimizer.lr". */
function plain(value: unknown, path: string): unknown {
  const isMetric = path.startsWith("metrics.");
  switch (kindOf(value)) {
    case "Undefined":
    case "Null":
    case "String":
    case "Boolean":
    case "Date":
      return value;
    case "Number":
      if (Number.isFinite(value)) {
        return value;
      }
      if (isMetric) {
        return "NaN";
      }
      throw invalid(`${path} is ${value}; it must be finite`);
    case "Array":
      return (value as unknown[]).map((item) => plain(item, path));
    case "Object":
      return Object.fromEntries(
        Object.entries(value as Fields).map(([key, item]) => [
          key,
          plain(item, path ? `${path}.${key}` : key),
        ]),
      );
    default:
      if (isMetric) {
        return null; // The server leaves it out, and says so.
      }
      throw invalid(`${path} is a ${kindOf(value)}, which JSON cannot hold`);
  }
}
