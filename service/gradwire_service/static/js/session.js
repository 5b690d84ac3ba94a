// One session.

import * as actions from "./actions.js";
import { now, request, sessionPath } from "./api.js";
import { Charts } from "./charts.js";
import { settingsCard, Tensors } from "./details.js";
import { badge, fill, h, named, stat } from "./dom.js";
import { federationCards } from "./federation.js";
import { bytes, count, duration, plural } from "./format.js";
import { refreshList } from "./list.js";
import { poll } from "./poll.js";
import { hasRate, rateStat } from "./rate.js";
import { Run } from "./run.js";
import { Kept } from "./versions.js";

function stats({ status, records }) {
  const last = records.at(-1);
  return [
    stat("Version", count(status.version), status.step !== status.version && plural(status.step, "step")),
    hasRate(status) && rateStat(status),
    stat("Parameters", count(status.parameter_count), `${bytes(status.state_bytes)} with state`),
    stat("Last version", last ? `${duration(now() - last.time)} ago` : "–"),
  ];
}

const badgesOf = ({ optimizer, mode }) => [badge(optimizer, "accent"), mode && badge(`federated: ${mode}`)];

/** A button's `name` is its action, and its `value` the kept version that it acts on, if any. */
const buttonsOf = (status) => [
  hasRate(status) && h("button", { name: "changeRate" }, "Change rate"),
  h("button", { name: "keep" }, "Keep"),
  h("button", { name: "fork" }, "Fork"),
  h("button", { name: "download" }, "Download"),
  h("button.danger", { name: "remove" }, "Delete"),
];

const rewindMarks = (records) =>
  records
    .filter((record) => record.rewound_to !== undefined)
    .map(({ version, rewound_to }) => ({ version, kind: "event", text: `Rewound to version ${count(rewound_to)}` }));

export function session(name, signal) {
  const readMore = async () => ({ kept: new Kept(await request(sessionPath(name, "/versions"), { signal })) });
  const run = new Run(name, signal, readMore);
  const charts = new Charts(signal);
  const tensors = new Tensors();
  const badges = h("span.badges");
  const buttons = h("div.buttons");
  const problem = h("p.problem", { role: "alert" });
  const missing = h("p.card.hint", { hidden: true }, "There is no session of this name now.");
  const numbers = h("dl.stats");
  const federation = h("div.pair");
  const versions = h("div");
  const settings = h("div");
  const details = h("div.pair", settings, tensors.element);
  const body = h("div.stack", { hidden: true }, numbers, federation, charts.element, versions, details);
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

  async function refresh() {
    await run.refresh();
    signal.throwIfAborted();
    const { status } = run;
    missing.hidden = !run.missing;
    body.hidden = run.missing;
    fill(badges, status && badgesOf(status));
    fill(buttons, status && buttonsOf(status));
    if (!status) return;
    const { kept } = run.more;
    fill(numbers, stats(run));
    fill(federation, status.mode && federationCards(run));
    fill(versions, kept.card(run));
    fill(settings, settingsCard(status));
    tensors.show(status);
    charts.show([run], { marks: [...kept.marks(), ...rewindMarks(run.records)], offer: (at) => kept.offer(at) });
  }

  const heading = h("div.heading", h("h1", named(name)), badges, buttons);
  const view = h("div.stack", { onclick }, heading, problem, missing, body);
  const hurry = poll(refresh, 1000, signal);
  return view;
}
