// The open round: who is in, and when it will close or what it waits for.

import { h, stat } from "../dom.js";
import { clock, count, countdown, duration, plural } from "../format.js";
import { now } from "../time.js";

const PHASES = { keys: "Keys", shares: "Shares", update: "Masked updates", unmask: "Unmasking" };

const more = (number, noun) => plural(number, `more ${noun}`);

function timeLeft(deadline) {
  const left = deadline - now();
  return left > 0 ? `in ${countdown(left)}` : "now";
}

/**
 * A round, or its first secure phase, that takes in clients. It ends at once with `lacking` more, or at its
 * deadline if `needed` more have come. `verb` names that end.
 */
function gathering({ verb, needed, lacking, deadline, lengthS, noun, isDrawn }) {
  const byQuorum = lacking !== null && more(lacking, noun);
  if (!lengthS) return byQuorum ? stat("Waits for", byQuorum) : stat(verb, "by hand only");
  if (needed <= 0) {
    return stat(verb, timeLeft(deadline), `at ${clock(deadline)}${byQuorum ? `, or with ${byQuorum}` : ""}`);
  }
  if (isDrawn && deadline !== null) {
    return stat("Waits for", more(needed, "client"), `or is drawn again ${timeLeft(deadline)}`);
  }
  if (lacking !== null && lacking <= needed) return stat("Waits for", byQuorum);
  let then = `then until ${countdown(lengthS)} after the first`;
  if (deadline !== null) {
    then = deadline > now() ? `then until ${clock(deadline)}` : "its deadline has passed";
  }
  return stat("Waits for", more(needed, "client"), then);
}

function secureOutlook({ secure, quorum, min_clients, deadline }, settings, isDrawn) {
  if (secure.phase !== "keys") {
    return stat("Phase ends", timeLeft(deadline), `or with ${more(secure.awaited.length, "site")}`);
  }
  return gathering({
    verb: "Phase ends",
    needed: min_clients - secure.members.length,
    lacking: quorum && Math.max(1, quorum - secure.members.length),
    deadline,
    lengthS: settings.phase_s,
    noun: "site",
    isDrawn,
  });
}

function outlook({ round, privacy, settings: { federation } }, isDrawn) {
  const { received, quorum, min_clients, clients, cohort, deadline } = round;
  if (privacy?.budget_spent) return stat("Opens", "never", "the privacy budget is spent");
  // Only a round that was drawn in secret needs nobody.
  if (min_clients === 0) {
    return deadline === null
      ? stat("Waits for", "a site to ask", `then closes in ${countdown(federation.deadline_s)}`)
      : stat("Closes", timeLeft(deadline), `at ${clock(deadline)}, whoever is in`);
  }
  if (cohort?.length === 0) return stat("Waits for", federation.sample ? "its draw" : "a cohort");
  if (round.secure) return secureOutlook(round, federation.secure, isDrawn);
  return gathering({
    verb: "Closes",
    needed: min_clients - clients.length,
    lacking: quorum && quorum - received,
    deadline,
    lengthS: federation.deadline_s,
    noun: round.once_each ? "client" : "contribution",
    isDrawn,
  });
}

function ring({ received, quorum, cohort, once_each }) {
  const full = quorum ?? (once_each ? cohort?.length : null);
  const share = full ? Math.min(1, received / full) : 0;
  const background = `conic-gradient(var(--accent) ${share}turn, var(--line) 0)`;
  const text = h("div", h("b", count(received)), " ", h("small", full ? `of ${count(full)} in` : "in"));
  return h("div.ring", { style: { background } }, text);
}

function absences(clients) {
  const having = (state) => clients.filter((client) => client.state === state).length;
  const others = ["late", "dropped"].filter(having).map((state) => `${count(having(state))} ${state}`);
  return stat("Missing", count(having("missing")), others.length > 0 && `and ${others.join(", ")}`);
}

function phases({ phase, members, threshold }) {
  const steps = Object.entries(PHASES).map(([key, title]) =>
    h("li", { ariaCurrent: key === phase ? "step" : null }, title),
  );
  const needs = threshold ? `, of whom ${count(threshold)} must stay to the end` : " so far";
  return [
    h("ol.phases", { ariaLabel: "Phases of secure aggregation" }, steps),
    h("p.hint", `Secure aggregation: ${plural(members.length, "member")}${needs}.`),
  ];
}

const abandonment = ({ round, time, reason }) =>
  h("p.hint.prose", `Round ${count(round)} was abandoned ${duration(now() - time)} ago: ${reason}`);

export function roundCard(status, clients, isDrawn) {
  const { round } = status;
  const buttons = h(
    "span.buttons.small",
    { hidden: round.opened === null },
    h("button", { name: "closeRound", hidden: !round.received || round.min_clients === 0 }, "Close now"),
    h("button.danger", { name: "abandonRound" }, "Abandon"),
  );
  return h(
    "section.card",
    h("div.titled", h("h2", `Round ${count(round.number)}`), buttons),
    h(
      "div.round",
      ring(round),
      h("dl", outlook(status, isDrawn), status.mode === "rounds" && absences(clients)),
    ),
    round.secure && phases(round.secure),
    round.last_abandoned && abandonment(round.last_abandoned),
  );
}
