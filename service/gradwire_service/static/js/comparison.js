// Several sessions, overlaid.

import { swatch } from "./chart.js";
import { Charts, colorOf } from "./charts.js";
import { curveTitles, lastValue } from "./curves.js";
import { badge, fill, h, named, table } from "./dom.js";
import { count } from "./format.js";
import { poll } from "./poll.js";
import { sessionLink } from "./route.js";
import { Run } from "./run.js";

const COLUMNS = 5;

function optimizerOf(run, damaged) {
  if (damaged.has(run)) return badge("damaged", "danger");
  return run.missing ? badge("not found", "warning") : run.status.optimizer;
}

function legend(runs, damaged) {
  const columns = [...curveTitles(runs)].slice(0, COLUMNS);
  return table(
    ["Session", "Optimizer", "#Version", ...columns.map(([, title]) => `#${title}`)],
    runs.map((run, index) => [
      h("a.session", { href: sessionLink(run.name) }, swatch(colorOf(index)), named(run.name)),
      optimizerOf(run, damaged),
      run.status && count(run.status.version),
      ...columns.map(([key]) => lastValue(run.curves.get(key))),
    ]),
  );
}

export function comparison(title, hint, names, signal) {
  const runs = names.map((name) => new Run(name, signal));
  const latest = h("section.card.flush.legend", { hidden: true });
  const charts = new Charts(signal);
  // One damaged session must not hide the others.
  const damaged = new Set();
  const refreshOne = async (run) => {
    try {
      await run.refresh();
      damaged.delete(run);
    } catch (error) {
      if (error.code !== "damaged") throw error;
      damaged.add(run);
    }
  };
  const refresh = async () => {
    await Promise.all(runs.map(refreshOne));
    signal.throwIfAborted();
    latest.hidden = false;
    fill(latest, legend(runs, damaged));
    charts.show(runs);
  };
  poll(refresh, 1000, signal);
  return [h("div.heading", h("h1", title), h("p.hint", hint)), latest, charts.element];
}
