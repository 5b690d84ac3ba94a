// A long table, a page at a time, with a filter.

import { fill, filterField, h, matcher, table } from "./dom.js";
import { count } from "./format.js";

const FEW = 10;

export class Pager {
  #start = 0;
  #shown = null;
  #body = h("div");
  #place = h("span.hint");
  #previous = h("button", { onclick: () => this.#turn(this.#start - this.size) }, "Previous");
  #next = h("button", { onclick: () => this.#turn(this.#start + this.size) }, "Next");
  #footer = h("div.pager", this.#place, h("span.buttons.small", this.#previous, this.#next));

  /** `noun` is plural. `textOf(item)` is what the filter looks in. */
  constructor({ noun, size, none, textOf }) {
    Object.assign(this, { noun, size, none, textOf });
    this.filter = filterField(`Filter ${noun}`, () => this.#turn(0));
    this.element = h("div.paged", this.filter, this.#body, this.#footer);
  }

  /** Only the items on the page are given to `rowOf`. */
  show(items, headings, rowOf) {
    this.#shown = [items, headings, rowOf];
    this.filter.hidden = items.length <= FEW;
    const matches = matcher(this.filter);
    const found = items.filter((item) => matches(this.textOf(item)));
    if (this.#start >= found.length) this.#start = 0;
    const page = found.slice(this.#start, this.#start + this.size);
    const end = this.#start + page.length;
    const nothing = items.length ? "Nothing holds that." : this.none;
    fill(this.#body, page.length ? table(headings, page.map(rowOf)) : h("p.hint", nothing));
    fill(this.#place, `${count(this.#start + 1)}–${count(end)} of ${count(found.length)} ${this.noun}`);
    this.#footer.hidden = found.length <= this.size;
    this.#previous.disabled = this.#start === 0;
    this.#next.disabled = end === found.length;
  }

  #turn(start) {
    this.#start = start;
    this.show(...this.#shown);
    this.#body.firstChild.scrollTop = 0;
  }
}
