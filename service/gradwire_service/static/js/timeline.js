// A session's events, kept up to date by reading only what is new.

import { request, sessionPath } from "./api.js";
import { inWords } from "./wording.js";

// The server keeps 24,000.
const MOST_EVENTS = 30_000;

// These may explain a bend in a curve. The others have no version, or come with every round.
const MARKED = new Set([
  "settings_changed",
  "parameters_set",
  "checkpoint_loaded",
  "rewound",
  "forked",
  "round_closed",
  "round_abandoned",
]);

export class Timeline {
  /** Oldest first. Each has its `text`. */
  events = [];
  /** The latest `created` event, since a backup brings the earlier ones. */
  creation = null;

  constructor(name, signal) {
    this.path = sessionPath(name, "/events");
    this.signal = signal;
  }

  async refresh() {
    let after = this.events.at(-1)?.id ?? 0;
    while (after !== null) {
      const page = await request(this.path, { query: { after }, signal: this.signal });
      for (const event of page.events) {
        event.text = inWords(event);
        this.events.push(event);
        if (event.type === "created") this.creation = event;
      }
      after = page.next;
    }
    this.events.splice(0, this.events.length - MOST_EVENTS);
  }

  marks() {
    const marked = this.events.filter(({ type }) => MARKED.has(type));
    return marked.map(({ version, text }) => ({ version, kind: "event", text }));
  }
}
