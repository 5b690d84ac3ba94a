// The table of clients, and the curves of some of them.

import { swatch } from "../chart.js";
import { Charts, colorOf } from "../charts.js";
import { curveTitles, lastValue } from "../curves.js";
import { badge, card, h, named } from "../dom.js";
import { byName, count, duration, number } from "../format.js";
import { Pager } from "../pager.js";
import { now } from "../time.js";

const PLOTTED_AT_FIRST = 8;
const METRIC_COLUMNS = 2;
const TONES = { in: "good", joined: "good", late: "warning", missing: "danger", dropped: "danger" };

function attendance(name, roster, isSampled) {
  const marks = roster.recent.map(({ version, round, staleness }) => {
    let part = roster.wasAsked(name, round, isSampled) ? "absent" : "not asked";
    if (staleness.has(name)) part = staleness.get(name) ? "stale" : "in";
    return h(`span.${part.replace(" ", "-")}`, { title: `version ${count(version)}: ${part}` });
  });
  const times = roster.recent.filter(({ staleness }) => staleness.has(name)).length;
  return h("span.marks", { role: "img", ariaLabel: `in ${times} of the last ${marks.length}` }, marks);
}

function lastHeard({ latest, refusal }) {
  const ago = ({ time }) => `${duration(now() - time)} ago`;
  if (refusal) {
    return h("span.refusal", { title: refusal.detail }, `refused ${ago(refusal)}: ${refusal.code}`);
  }
  if (!latest) return "never";
  return latest.time ? ago(latest) : "this round";
}

export class Clients {
  #pager = new Pager({ noun: "clients", size: 50, none: "None is known yet.", textOf: ({ name }) => name });
  /** Null until the user chooses. */
  #chosen = null;
  #plotted = [];
  #shown = null;
  #charts;
  element = card("Clients", this.#pager.element);

  constructor(signal) {
    this.#charts = new Charts(signal, { label: "Filter the sites' metrics", legend: true });
    const hint = h("p.hint", "Click a name in the table of clients to add or remove its curves.");
    this.curves = h("section.stack", h("div.heading", h("h2", "By site"), hint), this.#charts.element);
    this.element.onclick = ({ target }) => {
      const name = target.closest("button.site")?.value;
      if (name === undefined) return;
      const others = this.#plotted.filter((other) => other !== name);
      this.#chosen = others.length < this.#plotted.length ? others : [...others, name];
      this.show(...this.#shown);
    };
  }

  show(clients, { status, roster, reports, marks }) {
    this.#shown = [clients, { status, roster, reports, marks }];
    const reporting = new Set(reports.clients());
    const first = [...reporting].sort(byName).slice(0, PLOTTED_AT_FIRST);
    this.#plotted = this.#chosen ?? first;
    const sites = this.#plotted.map((name) => reports.site(name));
    const firstSites = first.map((name) => reports.site(name));
    const columns = [...curveTitles([...firstSites, ...sites])].slice(0, METRIC_COLUMNS);
    const headings = ["Client", "Now", "Lately", "Last heard", "#Behind", "#Staleness"];
    this.#pager.show(clients, [...headings, ...columns.map(([, title]) => `#${title}`)], (client) => [
      reporting.has(client.name) ? this.#toggle(client.name) : named(client.name),
      client.state ? badge(client.state, TONES[client.state]) : "–",
      attendance(client.name, roster, status.settings.federation.sample),
      lastHeard(client),
      number(client.behind),
      number(client.latest?.staleness),
      ...columns.map(([key]) => lastValue(reports.site(client.name).curves.get(key))),
    ]);
    this.curves.hidden = !reporting.size;
    this.#charts.element.hidden = !sites.length;
    this.#charts.show(sites, { marks });
  }

  #toggle(name) {
    const place = this.#plotted.indexOf(name);
    const color = place < 0 ? "var(--line)" : colorOf(place);
    return h("button.site", { value: name, ariaPressed: place >= 0 }, swatch(color), named(name));
  }
}
