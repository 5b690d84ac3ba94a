// The learning rate in use, and the `lr_scale` that makes it another. That setting comes last of all, so it
// works under a schedule, with groups, and where a script sends its own rate.

import { stat } from "./dom.js";
import { joined, number } from "./format.js";

/** In the async and elastic modes, contributions move the model without the optimizer. */
export const hasRate = (status) => !status.mode || status.round !== null;

/** The next step's rates before `lr_scale`: the session's own if a tensor has it, then each group's. */
function unscaledRates({ settings, tensors, script_lr, schedule_factor }) {
  if (script_lr !== null) return [script_lr];
  const factor = settings.schedule ? schedule_factor : 1;
  if (factor == null) return [];
  const moved = Object.values(tensors).filter(({ buffer, frozen }) => !buffer && !frozen);
  const used = new Set(moved.map(({ group }) => group));
  const groups = settings.groups.filter((_, index) => used.has(index));
  const owners = used.has(null) || !groups.length ? [settings, ...groups] : groups;
  return [...new Set(owners.map(({ optimizer }) => optimizer.lr * factor))];
}

export function rateStat(status) {
  const { lr_scale, schedule } = status.settings;
  const [first, ...others] = unscaledRates(status).map((rate) => rate * lr_scale);
  const remarks = [
    status.script_lr !== null ? "from a script" : schedule && "on a schedule",
    lr_scale !== 1 && `scaled by ${number(lr_scale)}`,
    others.length > 0 && `other groups: ${others.map((rate) => number(rate)).join(", ")}`,
  ];
  return stat("Learning rate", number(first), joined(remarks, " · "));
}

function parsed(text, what) {
  const value = /^\s*(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*$/i.test(text) ? Number(text) : NaN;
  if (!Number.isFinite(value)) throw new Error(`A ${what} is a number such as 0.01 or 3e-4.`);
  return value;
}

const editable = (value) => String(Number(value.toPrecision(6)));

/** A dialog's field for `lr_scale` itself. */
export const scaleEntry = (properties) => ({
  field: { label: "Rate multiplier (lr_scale)", ...properties },
  scaleFor: (text) => parsed(text, "multiplier"),
});

/** A dialog's field for the rate, and `scaleFor(text, latestStatus)`. */
export function rateEntry(status) {
  const { lr_scale } = status.settings;
  const [unscaled] = unscaledRates(status);
  // No multiplier makes a rate of 0 another, as at the start of a warm-up.
  if (!unscaled) return scaleEntry({ value: editable(lr_scale) });
  return {
    field: { label: "Learning rate", value: editable(unscaled * lr_scale) },
    scaleFor(text, latest) {
      const scale = parsed(text, "learning rate") / unscaledRates(latest)[0];
      if (!Number.isFinite(scale)) {
        throw new Error("The rate is now 0 before lr_scale, so it cannot be scaled.");
      }
      return scale;
    },
  };
}
