// Numbers and names as people read them.

export const byName = new Intl.Collator("en", { numeric: true }).compare;

export const count = (value) => value.toLocaleString("en-US");

export const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 15 })
  .format;

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Leaves out the parts that are false, null or empty. */
export const joined = (parts, separator) => parts.filter(Boolean).join(separator);

export function number(value, digits = 4) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e6) return count(value);
  if (size >= 1e-3 && size < 1e6) return value.toLocaleString("en-US", { maximumSignificantDigits: digits });
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

/** For what must never be understated, such as privacy spent. */
export function roundedUp(value, digits = 3) {
  const nearest = Number(value.toPrecision(digits));
  const lastPlace = 10 ** (Math.floor(Math.log10(value)) - digits + 1);
  return number(nearest >= value ? nearest : Number((nearest + lastPlace).toPrecision(digits)), digits);
}

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return power ? `${(value / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${value} B`;
}

/** In the largest unit of which it has at least two. */
export function duration(seconds) {
  for (const [unit, lengthS] of Object.entries({ d: 86400, h: 3600, min: 60 })) {
    if (seconds >= 2 * lengthS) return `${Math.floor(seconds / lengthS)} ${unit}`;
  }
  return `${Math.floor(Math.max(0, seconds))} s`;
}

/** Time that is left, in its two largest units. It is rounded up, so that it never reads 0 too early. */
export function countdown(seconds) {
  const whole = Math.ceil(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  const minutes = Math.ceil(whole / 60);
  if (minutes < 1440) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  const hours = Math.ceil(minutes / 60);
  return `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

export function clock(seconds) {
  const moment = new Date(seconds * 1000);
  const isToday = moment.toDateString() === new Date().toDateString();
  const day = isToday ? {} : { dateStyle: "medium" };
  return moment.toLocaleString("en-US", { ...day, timeStyle: "medium", hourCycle: "h23" });
}

export function setting(value) {
  if (Array.isArray(value)) return `[${value.map(setting).join(", ")}]`;
  return typeof value === "string" ? value : JSON.stringify(value);
}
