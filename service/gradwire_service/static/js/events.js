// Where a session came from, and the list of its events.

import { badge, card, h, named } from "./dom.js";
import { clock, count, plural } from "./format.js";
import { Pager } from "./pager.js";
import { sessionLink } from "./route.js";

/** Nothing for a session that was created anew. */
export function origin({ creation }) {
  if (!creation?.source) return null;
  const { forked_from, version, step } = creation;
  const source = forked_from
    ? ["Forked from ", h("a", { href: sessionLink(forked_from) }, named(forked_from))]
    : creation.text;
  return [source, ` at version ${count(version)}, after ${plural(step, "step")}.`];
}

const row = ({ time, version, by, type, text }) => [
  [clock(time), version !== undefined && h("small.hint.below", `version ${count(version)}`)],
  h("span.prose", badge(by, type === "refused" ? "warning" : "plain"), " ", h("bdi", text)),
];

export class Events {
  #pager = new Pager({ noun: "events", size: 50, none: "None yet.", textOf: ({ text }) => text });
  element = card("Events", this.#pager.element);

  show({ events }) {
    this.#pager.show(events.toReversed(), ["When", "What"], row);
  }
}
