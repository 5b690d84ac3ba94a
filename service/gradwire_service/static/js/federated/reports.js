// What each site reported of each version: its evaluations, and the metrics of its training.

import { request, sessionPath } from "../api.js";
import { addPoint, evaluationCurve, metricCurve } from "../curves.js";

// The reply has no pages, so only the newest versions are asked for: as many as have about this many rows.
const MOST_ROWS = 50_000;

/** The newest version that is too old to read. */
function horizon(records) {
  let rows = 0;
  for (const { version, participant_count = 0, evaluation_count = 0 } of records.toReversed()) {
    if (rows > MOST_ROWS) return version;
    rows += participant_count + evaluation_count;
  }
  return -1;
}

export class Reports {
  /** Oldest first. */
  #rows = [];
  #byClient = new Map();
  #sites = new Map();

  constructor(name, signal) {
    this.path = sessionPath(name, "/evaluations");
    this.signal = signal;
  }

  /** A report changes its version's record, so only those from `changedFrom` on are read again. */
  async refresh({ records, changedFrom }) {
    if (changedFrom === Infinity) return;
    const tooOld = horizon(records);
    const after = Math.max(tooOld, changedFrom - 1);
    const { evaluations } = await request(this.path, { query: { after }, signal: this.signal });
    this.#rows = this.#rows.filter(({ version }) => version > tooOld && version <= after).concat(evaluations);
    const scored = this.#rows.filter(({ metrics }) => Object.keys(metrics).length);
    this.#byClient = Map.groupBy(scored, ({ client }) => client);
    this.#sites.clear();
  }

  /** Version → the reports that came with its contributions. */
  trainingByVersion() {
    const training = this.#rows.filter(({ kind }) => kind === "training");
    return Map.groupBy(training, ({ version }) => version);
  }

  /** Those that have reported a number. */
  clients() {
    return [...this.#byClient.keys()];
  }

  /** A client's {name, curves}, which can be drawn as a session's are. */
  site(name) {
    if (this.#sites.has(name)) return this.#sites.get(name);
    const curves = new Map();
    for (const { kind, version, metrics } of this.#byClient.get(name) ?? []) {
      const curveOf = kind === "evaluation" ? evaluationCurve : metricCurve;
      for (const [metric, value] of Object.entries(metrics)) {
        addPoint(curves, curveOf(metric), version, value);
      }
    }
    this.#sites.set(name, { name, curves });
    return this.#sites.get(name);
  }
}
