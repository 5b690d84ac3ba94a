// The vertical axis. A diverging run reaches 1e300 and a converging one 1e-300, which uPlot's own
// logarithmic scale and tick search do not cover; so it draws the logarithms, between ticks chosen here.

import { number } from "./format.js";

const HUGE = 1e307; // leaves room for a range's width and margins

function evenTicks(low, high, least = 0) {
  const rough = (high - low) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, unit * ([1, 2, 5].find((factor) => factor * unit >= rough) ?? 10));
  const first = Math.ceil(low / step);
  // Adding 0 turns -0 into 0, which would otherwise be labelled with its sign.
  return Array.from({ length: 7 }, (_, index) => (first + index) * step + 0).filter((tick) => tick <= high);
}

function logTicks(low, high) {
  if (high - low > 2) return evenTicks(low, high, 1);
  const decades = [0, 1, 2].map((index) => Math.floor(low) + index);
  const round = decades.flatMap((decade) => [1, 2, 5].map((factor) => decade + Math.log10(factor)));
  const inside = round.filter((tick) => tick >= low && tick <= high);
  return inside.length >= 3 ? inside : evenTicks(10 ** low, 10 ** high).map(Math.log10);
}

export const LINEAR = {
  forward: (value) => Math.max(-HUGE, Math.min(HUGE, value)),
  back: (place) => place,
  ticks: evenTicks,
  flatMargin: (place) => Math.abs(place) / 2 || 1,
};

export const LOG = {
  forward: (value) => (value > 0 ? Math.log10(value) : null),
  back: (place) => 10 ** place,
  ticks: logTicks,
  flatMargin: () => 0.5,
};

/** An exponential moving average over about a fiftieth of the points. It starts as their plain mean. */
export function smoothed(values) {
  const span = Math.max(3, values.filter((value) => value != null).length / 50);
  let mean = 0;
  let seen = 0;
  return values.map((value) => {
    if (value == null) return null;
    seen += 1;
    const weight = 1 / Math.min(seen, span);
    mean = mean * (1 - weight) + value * weight;
    return mean;
  });
}

export function range(scale, low, high) {
  if (low == null) return [0, 1];
  const flat = high - low <= Math.abs(high) * 1e-9;
  const margin = flat ? scale.flatMargin(high) : (high - low) * 0.06;
  return [low - margin, high + margin];
}

/** With as few digits as tell the ticks apart. */
export function labels(scale, ticks) {
  for (let digits = 3; ; digits++) {
    const texts = ticks.map((tick) => number(Number(scale.back(tick).toPrecision(12)), digits));
    if (new Set(texts).size === texts.length || digits === 12) return texts;
  }
}
