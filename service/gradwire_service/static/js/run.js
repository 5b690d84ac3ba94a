// One session's status and history, kept up to date by reading only what is new.

import { request, sessionPath } from "./api.js";
import { curvesOf } from "./curves.js";

// Evaluation metrics arrive after their version. So each refresh rereads the newest versions, and now and
// then one rereads a page of the older ones, in turn.
const OVERLAP = 20;
const SWEEP_EVERY = 5;
const SWEEP_PAGE = 2000;
// The server thins old records. After this many new ones, reading afresh does the same here.
const MOST_NEW_RECORDS = 50_000;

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
  /** How many records the last whole read gave. */
  #firstCount = null;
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
      const newCount = this.records.length - (this.#firstCount ?? 0);
      if (status.id !== this.#id || newCount > MOST_NEW_RECORDS) this.#forget();
      this.#id = status.id;
      await this.#readHistory();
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
    this.#firstCount = null;
    this.#swept = -1;
  }

  async #readHistory() {
    let after = Math.max(-1, (this.records.at(-1)?.version ?? -1) - OVERLAP);
    while (after !== null) after = await this.#readPage({ after });
    this.#refreshes += 1;
    if (this.#refreshes % SWEEP_EVERY === 0) {
      this.#swept = (await this.#readPage({ after: this.#swept, limit: SWEEP_PAGE })) ?? -1;
    }
    if (this.#changed) this.#rebuild();
    this.#firstCount ??= this.records.length;
  }

  /** Gives the version after which the next page starts, or null at the end. */
  async #readPage(query) {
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

  #rebuild() {
    this.records = [...this.#byVersion.values()].sort((a, b) => a.version - b.version);
    this.curves = curvesOf(this.records);
    this.#changed = false;
  }
}
