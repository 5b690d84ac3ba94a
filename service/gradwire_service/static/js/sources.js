// What a session's own page reads, beside its status and history.

import { request, sessionPath } from "./api.js";
import { EventLog } from "./eventlog.js";
import { Reports } from "./federated/reports.js";
import { Roster } from "./federated/roster.js";
import { Kept } from "./versions.js";

/** It is for one session, and not for another that takes the name. */
export class Sources {
  kept = null;

  constructor({ name, id }, signal) {
    Object.assign(this, { name, id, signal });
    this.eventLog = new EventLog(name, signal);
    this.reports = new Reports(name, signal);
    this.roster = new Roster(name, signal);
  }

  async refresh(status, run) {
    this.kept = new Kept(await request(sessionPath(this.name, "/versions"), { signal: this.signal }));
    await this.eventLog.refresh();
    if (!status.mode) return;
    await this.reports.refresh(run);
    await this.roster.refresh(run, this.eventLog, this.reports);
  }
}
