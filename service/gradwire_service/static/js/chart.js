// One quantity against the version, for one session or several.

import { lastValue } from "./curves.js";
import { fill, h, named } from "./dom.js";
import { compact, count, number } from "./format.js";
import { drawMarks, marksNear } from "./marks.js";
import { LINEAR, LOG, labels, range, smoothed } from "./scale.js";

const HEIGHT = 210;
const MOST_NOTES = 4;
// The user's choices, by key. They outlast a view.
const chosenLog = new Map();
const chosenSmooth = new Map();

export const swatch = (color) => h("span.swatch", { style: { background: color } });

/** A short piece of a line, as it is drawn. */
function sample({ color, dash = [] }) {
  if (!dash.length) return swatch(color);
  let end = 0;
  const stops = dash.map((length, index) => {
    end += length;
    return `${index % 2 ? "transparent" : color} 0 ${end}px`;
  });
  return h("span.swatch.dashed", { style: { background: `repeating-linear-gradient(90deg, ${stops})` } });
}

function versionLabels(ticks) {
  const format = ticks.every((tick) => tick % 1000 === 0) ? compact : count;
  return ticks.map((tick) => (Number.isInteger(tick) ? format(tick) : ""));
}

export class Chart {
  #lines = [];
  #values = [];
  #plot = null;
  #scale = LINEAR;
  #zoom = null;
  #marks = [];
  #picker = null;
  /** The version that the user picked last. */
  #picked = null;

  constructor(key, title, legend = false) {
    Object.assign(this, { key, title });
    this.latest = h("span.latest");
    this.note = h("span.note");
    this.reset = h("button", { hidden: true, onclick: () => this.#zoomTo(null) }, "Reset zoom");
    this.smooth = this.#toggle("smooth", `Smooth ${title}`, chosenSmooth);
    this.log = this.#toggle("log", `Log scale for ${title}`, chosenLog);
    this.tip = h("div.tip", { hidden: true });
    this.area = h("div.plot", { role: "img", ondblclick: () => this.#zoomTo(null) });
    const caption = h(
      "figcaption",
      h("h2", named(title)),
      this.latest,
      this.note,
      this.reset,
      this.smooth,
      this.log,
    );
    this.legend = h("div.key", { hidden: !legend });
    this.offered = h("div.offer");
    this.element = h("figure.card.chart", caption, this.area, this.legend, this.offered);
    this.resizing = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
    this.resizing.observe(this.area);
  }

  /**
   * `lines` are {name, color, dash, x, y}. A click picks the version `picker.nearest(place)`, and
   * `picker.offer(version)` is then shown under the chart.
   */
  show(lines, { marks = [], picker = null } = {}) {
    const sameMarks = JSON.stringify(marks) === JSON.stringify(this.#marks);
    this.#marks = marks;
    this.#picker = picker;
    this.#showOffer();
    const identity = (all) => JSON.stringify(all.map(({ name, color }) => [name, color]));
    const sameSeries = identity(lines) === identity(this.#lines);
    if (sameSeries && sameMarks && lines.every((line, index) => line.y === this.#lines[index].y)) return;
    this.#lines = lines;
    this.#values = uPlot.join(lines.map(({ x, y }) => [x, y]));
    if (!sameSeries) this.#build();
    fill(this.legend, !this.legend.hidden && lines.map((line) => h("span", sample(line), named(line.name))));
    const ends = lines.map(
      ({ name, x, y }) => `${name} is at ${number(y.at(-1))} at version ${count(x.at(-1))}`,
    );
    this.area.ariaLabel = `${this.title}: ${ends.join("; ")}`;
    this.latest.textContent = lines.length === 1 ? lastValue(lines[0]) : "";
    this.draw();
  }

  draw() {
    const [versions, ...raw] = this.#values;
    const smooth = chosenSmooth.get(this.key) ?? false;
    const columns = smooth ? raw.map(smoothed) : raw;
    const hidden = this.#lines.reduce((sum, { y }) => sum + y.filter((value) => value <= 0).length, 0);
    const log = chosenLog.get(this.key) ?? (!hidden && /loss|gradient_norm/i.test(this.key));
    this.#scale = log ? LOG : LINEAR;
    this.log.ariaPressed = log;
    this.smooth.ariaPressed = smooth;
    this.note.textContent = log && hidden ? `${count(hidden)} at or below 0 not drawn` : "";
    const place = (value) => (value == null ? null : this.#scale.forward(value));
    this.#plot.setData([versions, ...columns.map((values) => values.map(place))]);
  }

  destroy() {
    this.resizing.disconnect();
    this.#plot?.destroy();
    this.element.remove();
  }

  #showOffer() {
    fill(this.offered, this.#picked !== null && this.#picker.offer(this.#picked));
  }

  #size() {
    return { width: this.area.clientWidth, height: HEIGHT };
  }

  #toggle(text, ariaLabel, chosen) {
    const onclick = ({ target }) => {
      chosen.set(this.key, target.ariaPressed !== "true");
      this.draw();
    };
    return h("button", { ariaLabel, onclick }, text);
  }

  #zoomTo(versions) {
    this.#zoom = versions;
    this.reset.hidden = !versions;
    this.draw();
  }

  #build() {
    this.#plot?.destroy();
    const style = getComputedStyle(this.area);
    const font = `11px ${style.fontFamily}`;
    const grid = { stroke: () => style.borderColor, width: 1 };
    const axis = { font, stroke: () => style.color, grid, ticks: { show: false }, gap: 6 };
    const options = {
      ...this.#size(),
      padding: [16, 20, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { setScale: false }, points: { size: 7 } },
      scales: {
        x: {
          time: false,
          range: (_, low, high) => this.#zoom ?? (low < high ? [low, high] : [low - 1, low + 1]),
        },
        y: { range: (_, low, high) => range(this.#scale, low, high) },
      },
      axes: [
        {
          ...axis,
          size: 26,
          space: 64,
          grid: { show: false },
          values: (_, ticks) => versionLabels(ticks),
        },
        {
          ...axis,
          size: (_, texts) => 14 + 6.5 * Math.max(4, ...(texts ?? []).map((text) => text.length)),
          splits: (_, __, low, high) => this.#scale.ticks(low, high).filter(Number.isFinite),
          values: (_, ticks) => labels(this.#scale, ticks),
        },
      ],
      series: [{}, ...this.#lines.map((line, index) => this.#series(line, index))],
      hooks: {
        draw: [(plot) => drawMarks(plot, this.#marks, style.fontFamily)],
        setCursor: [() => this.#point()],
        setSelect: [() => this.#select()],
      },
    };
    this.#plot = new uPlot(options, null, this.area);
    this.#plot.over.append(this.tip);
    this.#plot.over.onclick = ({ clientX }) => {
      const left = clientX - this.#plot.over.getBoundingClientRect().left;
      this.#picked = this.#picker?.nearest(this.#plot.posToVal(left, "x")) ?? null;
      this.#showOffer();
    };
  }

  #series({ color, dash = [] }, index) {
    const points = { show: () => this.#lines[index].x.length <= 30, size: 5, fill: color };
    const scaledDash = dash.map((length) => length * uPlot.pxRatio);
    return { stroke: color, dash: scaledDash, width: 1.75, pxAlign: 0, spanGaps: true, points };
  }

  #select() {
    const { left, width } = this.#plot.select;
    const [from, to] = [left, left + width].map((place) => this.#plot.posToVal(place, "x"));
    this.#plot.setSelect({ width: 0, height: 0 }, false);
    if (width > 4 && to - from >= 1) this.#zoomTo([from, to]);
  }

  #point() {
    const { idx, left } = this.#plot?.cursor ?? {};
    this.tip.hidden = idx == null;
    if (idx == null) return;
    const rows = this.#lines.map((line, index) => {
      const value = this.#values[index + 1][idx];
      return (
        value != null && h("div", sample(line), h("span.tail", h("bdi", line.name)), h("b", number(value, 6)))
      );
    });
    const notes = marksNear(this.#plot, this.#marks, left)
      .slice(-MOST_NOTES)
      .map(({ version, text }) => h("p", h("small", `${count(version)}: `), named(text)));
    fill(this.tip, h("small", `version ${count(this.#values[0][idx])}`), rows, notes);
    this.tip.classList.toggle("left", left > this.#plot.over.clientWidth / 2);
  }
}
