// Curves of quantities against the version, in a Map from key to {title, x, y}.

import { byName, number } from "./format.js";

// A kind of curve is [key, title].
export const metricCurve = (name) => [`metric:${name}`, name];
export const evaluationCurve = (name) => [`evaluation:${name}`, `${name} (evaluation)`];
export const isMetric = (key) => key.includes(":");

/** The server gives null for a value that was not finite. It cannot be drawn, but must not pass unseen. */
export function addPoint(curves, [key, title], x, y) {
  if (y === null && curves.has(key)) curves.get(key).notFiniteAt = x;
  if (typeof y !== "number") return;
  if (!curves.has(key)) curves.set(key, { title, x: [], y: [] });
  const curve = curves.get(key);
  // A client may be in one buffer twice, and a chart has one value for a version.
  const place = curve.x.at(-1) === x ? curve.x.length - 1 : curve.x.length;
  curve.x[place] = x;
  curve.y[place] = y;
}

export const lastValue = (curve) =>
  curve?.notFiniteAt > curve?.x.at(-1) ? "not finite" : number(curve?.y.at(-1));

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / (values.length || 1);

/** The curves of a history's records, which are oldest first. */
export function curvesOf(records) {
  const curves = new Map();
  for (const record of records) {
    const add = (curve, value) => addPoint(curves, curve, record.version, value);
    for (const name in record.metrics) add(metricCurve(name), record.metrics[name]);
    for (const name in record.evaluation) add(evaluationCurve(name), record.evaluation[name]);
    add(["gradient_norm", "Gradient norm"], record.gradient_norm);
    add(["lr", "Learning rate"], record.lr);
    add(["participants", "Participants"], record.round && record.participant_count);
    add(["clip_norm", "Clip norm"], record.clip_norm);
    const { staleness } = record;
    add(["staleness", "Mean staleness"], Array.isArray(staleness) ? mean(staleness) : staleness);
  }
  if (!curves.get("staleness")?.y.some(Boolean)) curves.delete("staleness");
  return curves;
}

function rank(key) {
  if (!isMetric(key)) return 3;
  if (/:((train|val|valid|validation|eval|test)[_/.-])?loss$/i.test(key)) return 0;
  return /loss/i.test(key) ? 1 : 2;
}

/** The curves that any of `runs` has, as key → title: losses, other metrics, then the server's own. */
export function curveTitles(runs) {
  const titles = new Map(runs.flatMap((run) => [...run.curves].map(([key, { title }]) => [key, title])));
  return new Map([...titles].sort(([keyA, a], [keyB, b]) => rank(keyA) - rank(keyB) || byName(a, b)));
}
