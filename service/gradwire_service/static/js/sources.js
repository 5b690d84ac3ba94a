// What a session's own page reads, beside its status and history.

import { request, sessionPath } from "./api.js";
import { Reports } from "./federated/reports.js";
import { Roster } from "./federated/roster.js";
import { Timeline } from "./timeline.js";
import { Kept } from "./versions.js";

/** It is for one session, and not for another that takes the name. */
export class Sources {
  kept = null;

  constructor({ name, id }, signal) {
    Object.assign(this, { name, id, signal });
    this.timeline = new Timeline(name, signal);
    this.reports = new Reports(name, signal);
    this.roster = new Roster(name, signal);
  }

  async refresh(status, run) {
    this.kept = new Kept(await request(sessionPath(this.name, "/versions"), { signal: this.signal }));
    await this.timeline.refresh();
    if (!status.mode) return;
    await this.reports.refresh(run);
    await this.roster.refresh(run, this.timeline, this.reports);
  }
}
