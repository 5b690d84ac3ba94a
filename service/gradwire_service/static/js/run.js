// One session's status and history, kept up to date by reading only what is new.

import { request, sessionPath } from "./api.js";

// Evaluation metrics arrive after their version. So each refresh rereads the newest versions, and now and
// then one rereads a page of the older ones, in turn.
const OVERLAP = 20;
const SWEEP_EVERY = 5;
const SWEEP_PAGE = 2000;
// The server thins old records. Past this many, reading afresh does the same here.
const MOST_RECORDS = 60_000;

const mean = (values) => (values.length ? values.reduce((sum, value) => sum + value) / values.length : null);

export const isMetric = (key) => key.startsWith("metric:");

export class Run {
  status = null;
  /** What `readMore` gave for this status. */
  more = null;
  missing = false;
  /** Curve's key → {title, x, y}. It is a new Map whenever a record changed. */
  curves = new Map();
  /** Oldest first. */
  records = [];
  #byVersion = new Map();
  #refreshes = 0;
  #swept = -1;
  #changed = false;

  /** `readMore(status)` reads whatever else a view needs of the session. */
  constructor(name, signal, readMore = async () => null) {
    this.readMore = readMore;
    this.name = name;
    this.signal = signal;
  }

  async refresh() {
    try {
      const status = await request(sessionPath(this.name), { signal: this.signal });
      if (status.id !== this.status?.id || this.#byVersion.size > MOST_RECORDS) this.#forget();
      let after = Math.max(-1, (this.records.at(-1)?.version ?? -1) - OVERLAP);
      do after = await this.#read({ after });
      while (after !== null);
      if (++this.#refreshes % SWEEP_EVERY === 0) {
        this.#swept = (await this.#read({ after: this.#swept, limit: SWEEP_PAGE })) ?? -1;
      }
      this.more = await this.readMore(status);
      this.status = status;
      this.missing = false;
    } catch (error) {
      if (error.status !== 404 && error.status !== 422) throw error;
      this.status = null;
      this.missing = true;
      this.#forget();
    }
    if (this.#changed) this.#trace();
  }

  at(version) {
    return this.#byVersion.get(version);
  }

  latest(key) {
    return this.curves.get(key)?.y.at(-1);
  }

  #forget() {
    this.#changed ||= this.#byVersion.size > 0;
    this.#byVersion.clear();
    this.records = [];
    this.#swept = -1;
  }

  async #read(query) {
    const page = await request(sessionPath(this.name, "/history"), { query, signal: this.signal });
    for (const record of page.history) {
      const known = this.#byVersion.get(record.version);
      if (known && JSON.stringify(known) === JSON.stringify(record)) continue;
      this.#byVersion.set(record.version, record);
      this.#changed = true;
    }
    return page.next;
  }

  #trace() {
    this.records = [...this.#byVersion.values()].sort((a, b) => a.version - b.version);
    this.curves = new Map();
    this.#changed = false;
    const add = (key, title, x, y) => {
      if (typeof y !== "number") return;
      if (!this.curves.has(key)) this.curves.set(key, { title, x: [], y: [] });
      this.curves.get(key).x.push(x);
      this.curves.get(key).y.push(y);
    };
    for (const record of this.records) {
      const { version } = record;
      for (const [name, value] of Object.entries(record.metrics)) add(`metric:${name}`, name, version, value);
      add("gradient_norm", "Gradient norm", version, record.gradient_norm);
      add("lr", "Learning rate", version, record.lr);
      add("staleness", "Mean staleness", version, mean([record.staleness ?? []].flat()));
    }
    if (!this.curves.get("staleness")?.y.some(Boolean)) this.curves.delete("staleness");
  }
}

function rank(key) {
  if (!isMetric(key)) return 3;
  if (/^metric:((train|val|valid|validation|eval|test)[_/.-])?loss$/i.test(key)) return 0;
  return /loss/i.test(key) ? 1 : 2;
}

/** The curves that any of `runs` has, as key → title: the losses, the other metrics, then the server's own. */
export function curveTitles(runs) {
  const titles = new Map(runs.flatMap((run) => [...run.curves].map(([key, { title }]) => [key, title])));
  return new Map(
    [...titles].sort(([a], [b]) => rank(a) - rank(b) || a.localeCompare(b, "en", { numeric: true })),
  );
}
