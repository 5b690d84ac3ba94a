// A federated session's open round, its privacy, and who took part lately.

import { now } from "./api.js";
import { badge, card, h, named, stat, table } from "./dom.js";
import { count, duration, number, plural, roundedUp } from "./format.js";

const RECENT = 16;
const MOST_CLIENTS = 100;

function deadline(round, { deadline_s }) {
  if (round.deadline === null)
    return deadline_s ? stat("Deadline", `${number(deadline_s)} s`, "once one is in") : null;
  const left = round.deadline - now();
  if (left > 0) return stat("Deadline", `in ${duration(Math.ceil(left))}`);
  return stat(
    "Deadline",
    "passed",
    round.received < round.min_clients && `needs ${plural(round.min_clients, "client")}`,
  );
}

function spent({ epsilon, delta, rounds }) {
  const over = `at δ = ${number(delta)}, ${plural(rounds, "round")}`;
  return stat("ε spent", epsilon === null ? "unknown" : roundedUp(epsilon), over);
}

/** Each client's state in the open round. One is late when at least half of those expected are in. */
function states(round) {
  const late = round.clients.length > 0 && round.clients.length >= round.missing.length;
  return new Map([
    ...round.missing.map((name) => [name, late ? "late" : "waiting"]),
    ...round.clients.map((name) => [name, "in"]),
  ]);
}

function ring({ received, quorum }) {
  const share = quorum ? Math.min(1, received / quorum) : 0;
  const background = `conic-gradient(var(--accent) ${share}turn, var(--line) 0)`;
  const text = h("div", h("b", count(received)), " ", h("small", quorum ? `of ${count(quorum)} in` : "in"));
  return h("div.ring", { style: { background } }, text);
}

function roundCard({ round, privacy, settings }) {
  const late = [...states(round).values()].filter((state) => state === "late").length;
  const abandoned = round.last_abandoned;
  return card(
    `Round ${count(round.number)}`,
    h(
      "div.round",
      ring(round),
      h("dl", stat("Late", count(late)), deadline(round, settings.federation), privacy && spent(privacy)),
    ),
    privacy?.note && h("p.hint", `Privacy: ${privacy.note}`),
    abandoned &&
      h(
        "p.hint",
        `Round ${count(abandoned.round)} was abandoned ${duration(now() - abandoned.time)} ago: ${abandoned.reason}`,
      ),
  );
}

function attendance(name, recent) {
  const marks = recent.map(({ version, staleness }) => {
    const [tone, text] = !staleness.has(name)
      ? ["absent", "absent"]
      : staleness.get(name)
        ? ["stale", "stale"]
        : ["in", "in"];
    return h(`span.${tone}`, { title: `version ${count(version)}: ${text}` });
  });
  const times = recent.filter(({ staleness }) => staleness.has(name)).length;
  return h("span.marks", { role: "img", ariaLabel: `in ${times} of the last ${recent.length}` }, marks);
}

function clientsCard({ round }, records) {
  const recent = records
    .filter((record) => record.participants)
    .slice(-RECENT)
    .map(({ version, participants, staleness }) => ({
      version,
      staleness: new Map(participants.map((name, index) => [name, staleness?.[index] ?? 0])),
    }));
  const open = round?.contributions.map(({ client, staleness }) => [client, staleness]) ?? [];
  const latest = new Map([...recent.flatMap(({ staleness }) => [...staleness]), ...open]);
  const state = round ? states(round) : new Map();
  const all = [...new Set([...state.keys(), ...latest.keys()])];
  // When not all fit, the late ones matter most.
  const names = all
    .sort((a, b) => (state.get(b) === "late") - (state.get(a) === "late"))
    .slice(0, MOST_CLIENTS);
  const rows = names
    .sort()
    .map((name) => [
      named(name),
      state.has(name) ? badge(state.get(name), { in: "good", late: "warning" }[state.get(name)]) : "–",
      attendance(name, recent),
      number(latest.get(name)),
    ]);
  return card(
    "Clients",
    rows.length
      ? table(["Client", "Now", "Lately", "#Staleness"], rows)
      : h("p.hint", "None has contributed yet."),
    all.length > names.length && h("p.hint", `And ${count(all.length - names.length)} more.`),
  );
}

export const federationCards = ({ status, records }) => [
  status.round && roundCard(status),
  clientsCard(status, records),
];
