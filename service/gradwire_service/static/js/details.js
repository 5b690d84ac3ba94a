// A session's settings and tensors.

import { badge, card, fill, h, table } from "./dom.js";
import { count, plural, setting } from "./format.js";

const MOST_TENSORS = 200;

const isSet = (value) => value != null && !(Array.isArray(value) && !value.length);

function describe(value) {
  if (typeof value !== "object" || Array.isArray(value)) return h("code", setting(value));
  return Object.entries(value)
    .filter(([, item]) => isSet(item))
    .map(([key, item]) => h("code.pair", h("span", key), " ", setting(item)));
}

export function settingsCard({ settings }) {
  // What the `buffers` patterns matched is in the tensors' table.
  const { groups, buffers, optimizer, ...others } = settings;
  const grouped = (groups ?? []).map(({ match, optimizer }, index) => [`group ${index}`, { match, ...optimizer }]);
  const entries = [["optimizer", optimizer], ...grouped, ...Object.entries(others)].filter(([, v]) => isSet(v));
  return card("Settings", h("dl.settings", entries.map(([key, value]) => [h("dt", key), h("dd", describe(value))])));
}

const role = ({ buffer, group }) => (buffer ? badge("buffer") : group !== null && badge(`group ${group}`));

export class Tensors {
  #all = [];
  #filter = h("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter tensors" });
  #body = h("div");
  element = card("Tensors", this.#filter, this.#body);

  show({ tensors }) {
    this.#all = Object.entries(tensors);
    this.#filter.hidden = this.#all.length <= 10;
    this.#filter.oninput = () => this.#draw();
    this.#draw();
  }

  #draw() {
    const wanted = this.#filter.hidden ? "" : this.#filter.value.trim().toLowerCase();
    const found = this.#all.filter(([name]) => name.toLowerCase().includes(wanted));
    const rows = found.slice(0, MOST_TENSORS).map(([name, tensor]) => [
      [h("code", h("bdi", name)), " ", role(tensor)],
      tensor.dtype,
      tensor.shape.join(" × ") || "scalar",
      count(tensor.shape.reduce((product, length) => product * length, 1)),
    ]);
    const left = found.length - rows.length;
    fill(
      this.#body,
      this.#all.length ? table(["Name", "Type", "Shape", "#Elements"], rows) : h("p.hint", "No parameters yet."),
      left > 0 && h("p.hint", `${plural(left, "more tensor")}; filter to find one.`),
    );
  }
}
