// The live workers, and the room that is left.

import { request } from "./api.js";
import { badge, fill, h, meter, table } from "./dom.js";
import { bytes, count, number } from "./format.js";
import { poll } from "./poll.js";
import { storageStats } from "./storage.js";

const LATE_S = 1.5;

const row = (worker) => [
  h("code", worker.id),
  badge(worker.device, "accent"),
  h(
    "div.usage",
    meter(worker.resident_bytes, worker.memory_bytes, "Memory in use"),
    `${bytes(worker.resident_bytes)} of ${bytes(worker.memory_bytes)}`,
  ),
  count(worker.sessions),
  count(worker.queue_depth),
  number(worker.batch_size, 3),
  badge(`${worker.heartbeat_age_s.toFixed(1)} s ago`, worker.heartbeat_age_s > LATE_S ? "warning" : "good"),
];

export function workers(signal) {
  const body = h("div");
  const refresh = async () => {
    const alive = (await request("workers", { signal })).workers;
    const headings = ["Worker", "Device", "Memory", "#Sessions", "#Queue", "#Batch size", "#Heartbeat"];
    const none = h("p.card.hint", "No worker is alive. Start one with ", h("code", "gradwire worker"), ".");
    fill(body, alive.length ? h("section.card.flush", table(headings, alive.map(row))) : none);
  };
  const room = h("dl.stats");
  poll(refresh, 1000, signal);
  poll(async () => fill(room, storageStats(await request("storage", { signal }))), 2000, signal);
  const hint = h("p.hint", "Batch size is the mean number of writes in one launch.");
  return [h("div.heading", h("h1", "Workers"), hint), body, h("h2", "Storage"), room];
}
