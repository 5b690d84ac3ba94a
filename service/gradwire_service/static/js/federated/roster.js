// Every client that a federated session has heard of, and how it stands. The status knows only the open
// round, so this is put together from the history, the sites' reports, the events and the tokens.

import { request, sessionPath } from "../api.js";
import { byName } from "../format.js";
import { now } from "../time.js";

const RECENT = 16;
// Those that the organizer may have to chase come first.
const URGENT = new Set(["missing", "late", "dropped"]);

/** A site's part in a secure round, or null while it may yet join or is not a member. */
function secureState({ phase, members, awaited }, name, isIn) {
  if (awaited.includes(name)) return "awaited";
  if (isIn) return "in";
  if (!members.includes(name)) return null;
  return phase === "keys" || phase === "shares" ? "joined" : "dropped";
}

export class Roster {
  /** The last versions that clients made: {version, round, staleness}, with `staleness` a Map by client. */
  recent = [];
  /** Client → {version, time, staleness} of its last contribution that made a version. */
  #latest = new Map();
  #refusals = new Map();
  #revoked = new Set();
  /** Round → its cohort, where that was drawn or set by hand. Null if the event left it out as too long. */
  #cohorts = new Map();
  #lastSetByHand = null;
  #everAsked = new Set();
  #tokens = null;
  #lastVersion = -1;
  #lastEvent = 0;

  constructor(name, signal) {
    this.path = sessionPath(name, "/tokens");
    this.signal = signal;
  }

  async refresh({ records }, timeline, reports) {
    this.#addVersions(records, reports);
    for (const event of timeline.events) if (event.id > this.#lastEvent) this.#addEvent(event);
    this.#tokens ??= (await request(this.path, { signal: this.signal })).tokens;
  }

  /** Each as {name, state, latest, behind, refusal}: the urgent ones first, and then the stalest. */
  clients(status) {
    const { round, version, settings } = status;
    const open = new Map(round?.contributions.map((each) => [each.client, each]));
    const live = this.#tokens.filter(({ expires }) => expires === null || expires > now());
    const holders = new Set(live.map(({ client }) => client));
    const names = new Set([
      ...(settings.federation.cohort ?? []),
      ...(round?.cohort ?? []),
      ...(round?.secure?.members ?? []),
      ...holders,
      ...this.#everAsked,
      ...open.keys(),
      ...this.#latest.keys(),
      ...this.#refusals.keys(),
    ]);
    const cohort = round?.cohort && new Set(round.cohort);
    const isGone = (name) => this.#revoked.has(name) && !holders.has(name);
    const expected = new Set([...names].filter((name) => (cohort ? cohort.has(name) : !isGone(name))));
    const isRunning = status.mode === "rounds" && !status.privacy?.budget_spent;
    const isHalfIn = open.size > 0 && 2 * open.size >= expected.size;
    const stateOf = (name) => {
      const inSecure = round?.secure && secureState(round.secure, name, open.has(name));
      if (inSecure) return inSecure;
      if (open.has(name)) return "in";
      if (isGone(name)) return "revoked";
      if (!isRunning) return null;
      if (!expected.has(name)) return "not asked";
      if (this.#missedItsLast(name, settings.federation.sample)) return "missing";
      return isHalfIn || (round.secure && round.secure.phase !== "keys") ? "late" : "waiting";
    };
    const clients = [...names].map((name) => {
      const latest = open.get(name) ?? this.#latest.get(name);
      const behind = latest ? version - (latest.version ?? version) : null;
      const refusal = this.#refusals.get(name);
      const isRefused = refusal && !open.has(name) && refusal.time > (latest?.time ?? 0);
      return { name, state: stateOf(name), latest, behind, refusal: isRefused ? refusal : null };
    });
    // How old the model is that it last trained from.
    const age = ({ latest, behind }) => (latest ? behind + latest.staleness : Number.MAX_SAFE_INTEGER);
    return clients.sort(
      (a, b) => URGENT.has(b.state) - URGENT.has(a.state) || age(b) - age(a) || byName(a.name, b.name),
    );
  }

  /** Whether the open round's cohort was left to chance. One set by hand holds until the next version. */
  isDrawn({ settings, version }) {
    return Boolean(settings.federation.sample) && this.#lastSetByHand !== version;
  }

  /** Whether a round was for this client, as far as is known. */
  wasAsked(name, round, isSampled) {
    return this.#cohorts.has(round) ? Boolean(this.#cohorts.get(round)?.has(name)) : !isSampled;
  }

  #missedItsLast(name, isSampled) {
    const last = this.recent.findLast(
      ({ round, staleness }) => staleness.has(name) || this.wasAsked(name, round, isSampled),
    );
    return last !== undefined && !last.staleness.has(name);
  }

  #addVersions(records, reports) {
    const fresh = records.slice(records.findLastIndex(({ version }) => version <= this.#lastVersion) + 1);
    let reported;
    for (const { version, round, time, participants, participant_count, staleness } of fresh) {
      this.#lastVersion = version;
      let pairs = participants?.map((name, index) => [name, staleness[index]]);
      if (!pairs && participant_count !== undefined) {
        // The history only counts the clients of a large round, so their names come from their reports.
        reported ??= reports.trainingByVersion();
        pairs = reported.get(version)?.map((row) => [row.client, row.staleness]);
      }
      if (!pairs) continue;
      for (const [name, itsStaleness] of pairs) {
        this.#latest.set(name, { version, time, staleness: itsStaleness });
      }
      this.recent.push({ version, round, staleness: new Map(pairs) });
      if (this.recent.length > RECENT) this.recent.shift();
    }
  }

  #addEvent(event) {
    const { id, type, client, round, cohort } = event;
    this.#lastEvent = id;
    if (type === "refused" && client) this.#refusals.set(client, event);
    if (type === "token_revoked") this.#revoked.add(client);
    if (type.startsWith("token_")) this.#tokens = null;
    if (type === "cohort_set") this.#lastSetByHand = cohort === null ? null : event.version;
    if (type.startsWith("cohort_")) this.#addCohort(round, cohort);
  }

  #addCohort(round, cohort) {
    if (cohort === null) {
      this.#cohorts.delete(round); // The setting holds again.
      return;
    }
    const names = Array.isArray(cohort) ? new Set(cohort) : null;
    for (const name of names ?? []) this.#everAsked.add(name);
    this.#cohorts.set(round, names);
  }
}
