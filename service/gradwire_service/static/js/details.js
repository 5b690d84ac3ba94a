// A session's settings and tensors.

import { badge, card, fill, filterField, h, matcher, named, table } from "./dom.js";
import { count, plural, setting } from "./format.js";

const MOST_TENSORS = 200;

const isSet = (value) => value != null && !(typeof value === "object" && !Object.keys(value).length);

const isSection = (value) => typeof value === "object" && !Array.isArray(value);

function pairs(fields, prefix = "") {
  return Object.entries(fields)
    .filter(([, value]) => isSet(value))
    .map(([key, value]) =>
      isSection(value)
        ? pairs(value, `${prefix}${key}.`)
        : h("code", h("span", prefix + key), " ", setting(value)),
    );
}

export function settingsCard({ settings }) {
  // What the `buffers` and `frozen` patterns matched is in the tensors' table.
  const { optimizer, groups, buffers, default_buffers, frozen, ...others } = settings;
  const rest = Object.entries(others).filter(([, value]) => isSet(value));
  const sections = [
    ["optimizer", optimizer],
    ...(groups ?? []).map(({ match, optimizer }, index) => [`group ${index}`, { match, ...optimizer }]),
    ...rest.filter(([, value]) => isSection(value)),
    ["session", Object.fromEntries(rest.filter(([, value]) => !isSection(value)))],
  ];
  return card(
    "Settings",
    h(
      "dl.settings",
      sections.map(([title, fields]) => [h("dt", title), h("dd", pairs(fields))]),
    ),
  );
}

function role({ frozen, buffer, group }) {
  if (frozen) return badge("frozen");
  if (buffer) return badge("buffer");
  return group !== null && badge(`group ${group}`);
}

export class Tensors {
  #all = [];
  #filter = filterField("Filter tensors", () => this.#draw());
  #body = h("div");
  element = card("Tensors", this.#filter, this.#body);

  show({ tensors }) {
    this.#all = Object.entries(tensors);
    this.#filter.hidden = this.#all.length <= 10;
    this.#draw();
  }

  #draw() {
    const matches = matcher(this.#filter);
    const found = this.#all.filter(([name]) => matches(name));
    const rows = found
      .slice(0, MOST_TENSORS)
      .map(([name, tensor]) => [
        [h("code", named(name)), " ", role(tensor)],
        tensor.dtype,
        tensor.shape.join(" × ") || "scalar",
        count(tensor.shape.reduce((product, length) => product * length, 1)),
      ]);
    const left = found.length - rows.length;
    fill(
      this.#body,
      this.#all.length
        ? table(["Name", "Type", "Shape", "#Elements"], rows)
        : h("p.hint", "No parameters yet."),
      left > 0 && h("p.hint", `${plural(left, "more tensor")}; filter to find one.`),
    );
  }
}
