// One session's status and history, kept up to date by reading only what is new.

import { request, sessionPath } from "./api.js";
import { byName, number } from "./format.js";

// Evaluation metrics arrive after their version. So each refresh rereads the newest versions, and now and
// then one rereads a page of the older ones, in turn.
const OVERLAP = 20;
const SWEEP_EVERY = 5;
const SWEEP_PAGE = 2000;
// The server thins old records. Past this many, reading afresh does the same here.
const MOST_RECORDS = 60_000;

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / (values.length || 1);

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

/** Without `until_version`, asking could make the session draw a cohort. */
export const readStatus = (name, signal) =>
  request(sessionPath(name), { query: { until_version: 0 }, signal });

export class Run {
  status = null;
  missing = false;
  /** Curve's key → {title, x, y}. It is a new Map whenever a record changed. */
  curves = new Map();
  /** Oldest first. */
  records = [];
  /** The oldest version whose record has changed since `readMore` last succeeded. */
  changedFrom = Infinity;
  #byVersion = new Map();
  #id = null;
  #refreshes = 0;
  #swept = -1;
  #changed = false;

  /** `readMore(status)` reads whatever else a view needs of the session. */
  constructor(name, signal, readMore = async () => {}) {
    this.readMore = readMore;
    this.name = name;
    this.signal = signal;
  }

  async refresh() {
    try {
      const status = await readStatus(this.name, this.signal);
      if (status.id !== this.#id || this.#byVersion.size > MOST_RECORDS) this.#forget();
      this.#id = status.id;
      let after = Math.max(-1, (this.records.at(-1)?.version ?? -1) - OVERLAP);
      do after = await this.#read({ after });
      while (after !== null);
      if (++this.#refreshes % SWEEP_EVERY === 0) {
        this.#swept = (await this.#read({ after: this.#swept, limit: SWEEP_PAGE })) ?? -1;
      }
      if (this.#changed) this.#trace();
      await this.readMore(status);
      this.changedFrom = Infinity;
      this.status = status;
      this.missing = false;
    } catch (error) {
      if (error.status !== 404 && error.status !== 422) throw error;
      this.status = null;
      this.missing = true;
      this.#forget();
    }
  }

  #forget() {
    this.#byVersion.clear();
    this.records = [];
    this.curves = new Map();
    this.#swept = -1;
  }

  async #read(query) {
    const page = await request(sessionPath(this.name, "/history"), { query, signal: this.signal });
    for (const record of page.history) {
      const known = this.#byVersion.get(record.version);
      if (known && JSON.stringify(known) === JSON.stringify(record)) continue;
      this.#byVersion.set(record.version, record);
      this.#changed = true;
      this.changedFrom = Math.min(this.changedFrom, record.version);
    }
    return page.next;
  }

  #trace() {
    this.records = [...this.#byVersion.values()].sort((a, b) => a.version - b.version);
    this.curves = new Map();
    this.#changed = false;
    for (const record of this.records) {
      const add = (curve, value) => addPoint(this.curves, curve, record.version, value);
      for (const name in record.metrics) add(metricCurve(name), record.metrics[name]);
      for (const name in record.evaluation) add(evaluationCurve(name), record.evaluation[name]);
      add(["gradient_norm", "Gradient norm"], record.gradient_norm);
      add(["lr", "Learning rate"], record.lr);
      add(["participants", "Participants"], record.round && record.participant_count);
      add(["clip_norm", "Clip norm"], record.clip_norm);
      const { staleness } = record;
      add(["staleness", "Mean staleness"], Array.isArray(staleness) ? mean(staleness) : staleness);
    }
    if (!this.curves.get("staleness")?.y.some(Boolean)) this.curves.delete("staleness");
  }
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
