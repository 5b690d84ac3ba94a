// A session's kept versions: as marks on its curves, as a table, and with what can be done to each.

import { curveTitles, isMetric } from "./curves.js";
import { badge, card, h, named, table } from "./dom.js";
import { bytes, count, duration, number, plural } from "./format.js";
import { now } from "./time.js";

const MOST_ROWS = 100;
const NONE = "No version is kept yet. The Keep button keeps one, and the keep setting a series.";

/** `listing` is the reply of GET /versions. The current version counts only if a label holds it. */
export class Kept {
  constructor(listing) {
    this.labels = Map.groupBy(listing.labels, ({ version }) => version);
    this.current = listing.version;
    this.versions = listing.versions.filter((version) => version < this.current || this.labels.has(version));
    this.bytes = listing.bytes;
  }

  marks() {
    return this.versions.map((version) => {
      const text = this.labels
        .get(version)
        ?.map(({ label }) => label)
        .join(", ");
      return { version, kind: text ? "label" : "kept", text };
    });
  }

  /** The kept version that is nearest to `place`, or `place` itself if none is kept. */
  nearest(place) {
    const distance = (version) => Math.abs(version - place);
    return this.versions.toSorted((a, b) => distance(a) - distance(b))[0] ?? place;
  }

  /** What can be done with a version that was picked. Nothing, once it is no longer kept. */
  offer(version) {
    if (!this.versions.length) return h("span.hint", NONE);
    if (!this.versions.includes(version)) return null;
    return [h("b", `Kept version ${count(version)}`), this.#badges(version), this.#buttons(version)];
  }

  card(run) {
    const [key, title] = [...curveTitles([run])].find(([key]) => isMetric(key)) ?? [];
    const curve = run.curves.get(key);
    const newestFirst = this.versions.toReversed();
    const labelledFirst = newestFirst.toSorted((a, b) => this.labels.has(b) - this.labels.has(a));
    const shown = labelledFirst.slice(0, MOST_ROWS).sort((a, b) => b - a);
    const rows = shown.map((version) => [
      [count(version), " ", this.#badges(version)],
      ...(key ? [number(curve.y[curve.x.indexOf(version)])] : []),
      this.#buttons(version),
    ]);
    const more = this.versions.length - shown.length;
    return card(
      "Kept versions",
      rows.length > 0 && table(["Version", ...(key ? [`#${title}`] : []), ""], rows),
      h(
        "p.hint",
        rows.length
          ? `They cost ${bytes(this.bytes)} of storage. A click on a curve picks the nearest.`
          : NONE,
        more > 0 && ` That also reaches the ${plural(more, "other")}.`,
      ),
    );
  }

  #badges(version) {
    return h(
      "span.badges",
      this.labels.get(version)?.map(({ label, expires }) => {
        const left = expires !== null && ` · ${duration(expires - now())} left`;
        return badge([named(label), left], "accent");
      }),
    );
  }

  #buttons(version) {
    const button = (name, text) =>
      h("button", { name, value: version, ariaLabel: `${text} version ${version}` }, text.split(" ")[0]);
    return h(
      "span.buttons.small",
      version !== this.current && button("rewind", "Rewind to"),
      button("fork", "Fork from"),
      button("download", "Download"),
    );
  }
}
