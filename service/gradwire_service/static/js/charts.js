// A chart for each quantity that some sessions recorded, or one for all the metrics that pass a filter.

import { Chart } from "./chart.js";
import { curveTitles, isMetric } from "./curves.js";
import { filterField, h, matcher } from "./dom.js";
import { count } from "./format.js";

// Each has enough contrast on both the light and the dark background.
const COLORS = ["#5b6cf0", "#e8792b", "#14a38b", "#dc4f86", "#a561e0", "#2b9fd9", "#b39215", "#7f8aa3"];
const DASHES = [[], [7, 4], [2, 3], [10, 3, 2, 3]];
const METRICS_AT_A_TIME = 12;

export const colorOf = (index) => COLORS[index] ?? `oklch(0.65 0.15 ${index * 137.5})`;

const linesOf = (runs, key) =>
  runs
    .map((run, index) => ({ ...run.curves.get(key), name: run.name, color: colorOf(index) }))
    .filter((line) => line.x);

/** With several sessions, the colour stays the session's and the dash tells the metric. */
function together(runs, metrics) {
  const lines = metrics.flatMap(([key, title], index) =>
    linesOf(runs, key).map((line) =>
      runs.length > 1
        ? { ...line, name: `${line.name}: ${title}`, dash: DASHES[index % DASHES.length] }
        : { ...line, name: title, color: colorOf(index) },
    ),
  );
  const title = metrics.map(([, title]) => title).join(", ");
  return { key: `together:${title}`, title, lines, legend: true };
}

export class Charts {
  #charts = new Map();
  #shown = [[], {}];
  #limit = METRICS_AT_A_TIME;
  #filter;
  #legend;
  #together = h("input", { type: "checkbox", onchange: () => this.#showAgain() });
  #tools = h("div.tools", { hidden: true }, h("label", this.#together, "On one chart"));
  #grid = h("div.charts");
  #empty = h("p.card.hint", { hidden: true });
  #more = h("button", { hidden: true });
  element = h("div.stack", this.#tools, this.#empty, this.#grid, this.#more);

  constructor(signal, { label = "Filter metrics", legend = false } = {}) {
    this.#legend = legend;
    this.#filter = filterField(label, () => this.#showAgain());
    this.#tools.prepend(this.#filter);
    this.#more.onclick = () => {
      this.#limit += METRICS_AT_A_TIME;
      this.#showAgain();
    };
    addEventListener("themechange", () => this.#charts.forEach((chart) => chart.draw()), { signal });
    signal.addEventListener("abort", () => this.#charts.forEach((chart) => chart.destroy()));
  }

  /** A run needs only a `name` and `curves`. `annotations` are as for a Chart. */
  show(runs, annotations = {}) {
    this.#shown = [runs, annotations];
    const wanted = this.#wanted(runs);
    this.#grid.hidden = !wanted.length;
    for (const [key, chart] of this.#charts) {
      if (wanted.some((each) => each.key === key)) continue;
      this.#charts.delete(key);
      chart.destroy();
    }
    wanted.forEach(({ key, title, legend }, index) => {
      if (this.#charts.has(key)) return;
      this.#charts.set(key, new Chart(key, title, legend));
      this.#grid.insertBefore(this.#charts.get(key).element, this.#grid.children[index] ?? null);
    });
    for (const { key, lines } of wanted) this.#charts.get(key).show(lines, annotations);
  }

  #showAgain() {
    this.show(...this.#shown);
  }

  #wanted(runs) {
    const titles = [...curveTitles(runs)];
    const all = titles.filter(([key]) => isMetric(key));
    this.#tools.hidden = this.#filter.hidden = all.length < 2;
    const matches = matcher(this.#filter);
    const found = all.filter(([, title]) => matches(title));
    const metrics = found.slice(0, this.#limit);
    this.#more.hidden = metrics.length === found.length;
    this.#more.textContent = `Show more metrics (${count(found.length - metrics.length)} left)`;
    this.#empty.hidden = all.length ? found.length > 0 : titles.length > 0;
    this.#empty.textContent = all.length ? "No metric's name holds that." : nothingYet(runs);
    const alone = ([key, title]) => ({ key, title, lines: linesOf(runs, key), legend: this.#legend });
    return [
      ...(this.#together.checked && metrics.length > 1 ? [together(runs, metrics)] : metrics.map(alone)),
      ...titles.filter(([key]) => !isMetric(key)).map(alone),
    ];
  }
}

function nothingYet(runs) {
  return runs.some(({ status }) => status?.version > 0)
    ? "Curves begin with the next step. A fork or a checkpoint brings no history."
    : "No steps yet. Curves appear here as soon as there is one.";
}
