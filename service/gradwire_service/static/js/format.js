// Numbers as people read them.

export const count = (value) => value.toLocaleString("en-US");

export const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 15 })
  .format;

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function number(value, digits = 4) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e6) return count(value);
  if (size >= 1e-3 && size < 1e6) return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return power ? `${(value / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${value} B`;
}

export function duration(seconds) {
  const [unit, length] = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
  ].find(([, s]) => seconds >= 2 * s) ?? ["s", 1];
  return `${Math.floor(Math.max(0, seconds) / length)} ${unit}`;
}

export function setting(value) {
  if (Array.isArray(value)) return `[${value.map(setting).join(", ")}]`;
  return typeof value === "string" ? value : JSON.stringify(value);
}
