// One session.

import * as actions from "./actions.js";
import { Charts } from "./charts.js";
import { settingsCard, Tensors } from "./details.js";
import { badge, fill, h, named, stat } from "./dom.js";
import { Events, origin } from "./events.js";
import { Clients } from "./federated/clients.js";
import { privacyCard } from "./federated/privacy.js";
import { roundCard } from "./federated/round.js";
import { bytes, count, duration, plural } from "./format.js";
import { refreshList } from "./list.js";
import { poll } from "./poll.js";
import { hasRate, rateStat } from "./rate.js";
import { Run } from "./run.js";
import { Sources } from "./sources.js";
import { now } from "./time.js";

function stats({ status, records }) {
  const last = records.at(-1);
  return [
    stat("Version", count(status.version), status.step !== status.version && plural(status.step, "step")),
    hasRate(status) && rateStat(status),
    stat("Parameters", count(status.parameter_count), `${bytes(status.state_bytes)} with state`),
    stat("Last version", last ? `${duration(now() - last.time)} ago` : "–"),
  ];
}

const badgesOf = ({ optimizer, mode, round, privacy }) => [
  badge(optimizer, "accent"),
  mode && badge(`federated: ${mode}`),
  privacy && badge("private"),
  round?.secure && badge("secure"),
];

/** A button's `name` is its action, and its `value` the kept version that it acts on, if any. */
const buttonsOf = (status) => [
  hasRate(status) && h("button", { name: "changeRate" }, "Change rate"),
  h("button", { name: "keep" }, "Keep"),
  h("button", { name: "fork" }, "Fork"),
  h("button", { name: "download" }, "Download"),
  h("button.danger", { name: "remove" }, "Delete"),
];

export function session(name, signal) {
  let sources = null;
  const run = new Run(name, signal, (status) => {
    if (sources?.id !== status.id) sources = new Sources(status, signal);
    return sources.refresh(status, run);
  });
  const charts = new Charts(signal);
  const clients = new Clients(signal);
  const events = new Events();
  const tensors = new Tensors();
  const badges = h("span.badges");
  const buttons = h("div.buttons");
  const problem = h("p.problem", { role: "alert" });
  const missing = h("p.card.hint", { hidden: true }, "There is no session of this name now.");
  const numbers = h("dl.stats");
  const source = h("p.hint.origin");
  const rounds = h("div.pair");
  const federation = h("div.stack", rounds, clients.element);
  const versions = h("div");
  const settings = h("div");
  const body = h(
    "div.stack",
    { hidden: true },
    source,
    numbers,
    federation,
    charts.element,
    clients.curves,
    h("div.pair", versions, events.element),
    h("div.pair", settings, tensors.element),
  );
  const busy = new Set();

  async function onclick({ target }) {
    const action = target.matches("button") && actions[target.name];
    if (!action || busy.has(action)) return;
    const version = target.value ? Number(target.value) : undefined;
    busy.add(action);
    view.ariaBusy = true;
    problem.textContent = "";
    try {
      await action({ status: run.status, signal, version });
    } catch (error) {
      problem.textContent = `${target.textContent} failed: ${error.message}`;
      problem.scrollIntoView({ block: "nearest" });
    }
    busy.delete(action);
    view.ariaBusy = busy.size > 0;
    hurry();
    refreshList();
  }

  function showFederation(status, marks) {
    federation.hidden = clients.curves.hidden = !status.mode;
    if (!status.mode) return;
    const { roster, reports } = sources;
    const known = roster.clients(status);
    fill(
      rounds,
      status.round && roundCard(status, known, roster.isDrawn(status)),
      status.privacy && privacyCard(status.privacy),
    );
    clients.show(known, { status, roster, reports, marks });
  }

  async function refresh() {
    await run.refresh();
    signal.throwIfAborted();
    const { status } = run;
    missing.hidden = !run.missing;
    body.hidden = run.missing;
    fill(badges, status && badgesOf(status));
    fill(buttons, status && buttonsOf(status));
    if (!status) return;
    const { kept, timeline } = sources;
    const marks = [...kept.marks(), ...timeline.marks()];
    fill(source, origin(timeline));
    fill(numbers, stats(run));
    showFederation(status, marks);
    charts.show([run], { marks, picker: kept });
    fill(versions, kept.card(run));
    events.show(timeline);
    fill(settings, settingsCard(status));
    tensors.show(status);
  }

  const heading = h("div.heading", h("h1", named(name)), badges, buttons);
  const view = h("div.stack", { onclick }, heading, problem, missing, body);
  const hurry = poll(refresh, 1000, signal);
  return view;
}
