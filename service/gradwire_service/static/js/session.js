// One session.

import { changeRate, download, fork, remove } from "./actions.js";
import { now } from "./api.js";
import { Charts } from "./charts.js";
import { settingsCard, Tensors } from "./details.js";
import { badge, fill, h, stat } from "./dom.js";
import { federationCards } from "./federation.js";
import { bytes, count, duration, number, plural } from "./format.js";
import { refreshList } from "./list.js";
import { poll } from "./poll.js";
import { Run } from "./run.js";

function stats({ status, records }) {
  const last = records.at(-1);
  return [
    stat("Version", count(status.version), status.step !== status.version && plural(status.step, "step")),
    stat(
      "Learning rate",
      number(status.settings.optimizer.lr),
      status.settings.schedule && "before the schedule",
    ),
    stat("Parameters", count(status.parameter_count), `${bytes(status.state_bytes)} with state`),
    stat("Last version", last ? `${duration(now() - last.time)} ago` : "–"),
  ];
}

export function session(name, signal) {
  const [run, charts, tensors] = [new Run(name, signal), new Charts(signal), new Tensors()];
  const [badges, numbers, federation, settings] = [h("span.badges"), h("dl.stats"), h("div.pair"), h("div")];
  const problem = h("p.problem", { role: "alert" });
  const button = (selector, label, action) => {
    const onclick = async ({ target }) => {
      if (target.ariaBusy) return;
      target.ariaBusy = true;
      problem.textContent = "";
      await action(run.status).catch((error) => (problem.textContent = `${label} failed: ${error.message}`));
      target.ariaBusy = null;
      hurry();
      refreshList();
    };
    return h(selector, { onclick }, label);
  };
  const buttons = h(
    "div.buttons",
    { hidden: true },
    button("button", "Change rate", changeRate),
    button("button", "Fork", fork),
    button("button", "Download", download),
    button("button.danger", "Delete", remove),
  );
  const missing = h("p.card.hint", { hidden: true }, "There is no session of this name now.");
  const details = h("div.pair", settings, tensors.element);
  const body = h("div.stack", { hidden: true }, numbers, federation, charts.element, details);

  const refresh = async () => {
    await run.refresh();
    signal.throwIfAborted();
    const { status } = run;
    missing.hidden = !run.missing;
    body.hidden = buttons.hidden = run.missing;
    fill(
      badges,
      status && [badge(status.optimizer, "accent"), status.mode && badge(`federated: ${status.mode}`)],
    );
    if (!status) return;
    fill(numbers, stats(run));
    fill(federation, status.mode && federationCards(run));
    fill(settings, settingsCard(status));
    tensors.show(status);
    charts.show([run]);
  };
  const hurry = poll(refresh, 1000, signal);
  return [h("div.heading", h("h1", h("bdi", name)), badges, buttons), problem, missing, body];
}
