// A chart for each quantity that some sessions recorded.

import { Chart } from "./chart.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { curveTitles } from "./run.js";

// Each has enough contrast on both the light and the dark background.
const COLORS = ["#5b6cf0", "#e8792b", "#14a38b", "#dc4f86", "#a561e0", "#2b9fd9", "#b39215", "#7f8aa3"];
const METRICS_AT_A_TIME = 12;

export const colorOf = (index) => COLORS[index] ?? `oklch(0.65 0.15 ${index * 137.5})`;

export class Charts {
  #charts = new Map();
  #runs = [];
  #limit = METRICS_AT_A_TIME;
  #grid = h("div.charts");
  #empty = h("p.card.hint", { hidden: true }, "No steps yet. Curves appear here as soon as there is one.");
  #more = h("button", { hidden: true });
  element = h("div.stack", this.#grid, this.#empty, this.#more);

  constructor(signal) {
    this.#more.onclick = () => {
      this.#limit += METRICS_AT_A_TIME;
      this.show(this.#runs);
    };
    addEventListener("themechange", () => this.#charts.forEach((chart) => chart.draw()), { signal });
    signal.addEventListener("abort", () => this.#charts.forEach((chart) => chart.destroy()));
  }

  show(runs) {
    this.#runs = runs;
    const titles = curveTitles(runs);
    const held = [...titles.keys()].filter((key) => key.startsWith("metric:")).slice(this.#limit);
    held.forEach((key) => titles.delete(key));
    this.#more.hidden = !held.length;
    this.#more.textContent = `Show more metrics (${count(held.length)} left)`;
    this.#empty.hidden = titles.size > 0;
    this.#grid.hidden = !titles.size;
    for (const [key, chart] of this.#charts) {
      if (!titles.has(key) && this.#charts.delete(key)) chart.destroy();
    }
    [...titles].forEach(([key, title], index) => {
      if (this.#charts.has(key)) return;
      this.#charts.set(key, new Chart(key, title));
      this.#grid.insertBefore(this.#charts.get(key).element, this.#grid.children[index] ?? null);
    });
    for (const [key, chart] of this.#charts) {
      const lines = runs.map((run, index) => ({
        name: run.name,
        color: colorOf(index),
        ...run.curves.get(key),
      }));
      chart.show(lines.filter((line) => line.x));
    }
  }
}
