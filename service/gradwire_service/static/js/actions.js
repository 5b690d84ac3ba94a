// What can be done to a session. Each takes the status that the user saw, and the `signal` that ends its
// view. A name may pass to another session at any time, so each names the session by its id too.

import { request, sessionPath } from "./api.js";
import { ask } from "./dialog.js";
import { h, named } from "./dom.js";
import { count, joined, plural } from "./format.js";
import { makeSession } from "./naming.js";
import { hasRate, rateEntry, scaleEntry } from "./rate.js";
import { readStatus } from "./run.js";

const UNDO_S = 24 * 3600;

/** The status as it is now. It refuses a replaced session in plainer words than the server would. */
async function latest({ name, id }) {
  const status = await readStatus(name);
  if (status.id !== id) throw new Error("Another session has taken this name, so nothing was done.");
  return status;
}

const labelPath = (name, label) => sessionPath(name, `/versions/${encodeURIComponent(label)}`);

export function changeRate({ status, signal }) {
  const { schedule, groups } = status.settings;
  const { field, scaleFor } = rateEntry(status);
  const remarks = [
    "This sets lr_scale, which multiplies every rate from the next step on.",
    status.script_lr !== null ? "The script's own changes go on." : schedule && "The schedule goes on.",
    groups.length > 0 && "The groups keep their ratios.",
  ];
  return ask({
    title: "Change the learning rate",
    text: joined(remarks, " "),
    fields: [field],
    verb: "Apply",
    signal,
    async act(typed) {
      const body = { lr_scale: scaleFor(typed, await latest(status)) };
      await request(sessionPath(status.name), { method: "PATCH", query: { session_id: status.id }, body });
    },
  });
}

export function keep({ status, signal }) {
  return ask({
    title: "Keep the current version",
    text: "You can then rewind to it, fork from it or download it. A label that is in use moves here.",
    fields: [{ label: "Label", maxLength: 100, pattern: "\\s*[^.\\/\\s][^\\/]*" }],
    verb: "Keep",
    signal,
    async act(label) {
      await latest(status);
      await request(labelPath(status.name, label.trim()), { method: "PUT", body: { session_id: status.id } });
    },
  });
}

/** From a kept `version`, or else from the present. */
export function fork({ status, signal, version }) {
  const isPast = version !== undefined;
  // A past version has the settings and the schedule's position that it had, which the status does not give.
  const { field, scaleFor } = isPast
    ? scaleEntry({ value: "", required: false, placeholder: "As it was" })
    : rateEntry(status);
  const name = isPast ? `${status.name}-v${version}` : `${status.name}-fork`;
  return ask({
    title: isPast ? `Fork from version ${count(version)}` : "Fork this session",
    text: "The fork starts with the same parameters, optimizer state and settings.",
    fields: [{ label: "Name", value: name }, hasRate(status) && field].filter(Boolean),
    verb: "Fork",
    signal,
    async act(typed, rate = field.value) {
      const source = await latest(status);
      const changes = rate === field.value ? {} : { lr_scale: scaleFor(rate, source) };
      const query = { session_id: status.id };
      await makeSession(typed, (name) =>
        request(sessionPath(status.name, "/fork"), {
          method: "POST",
          query,
          body: { name, version, ...changes },
        }),
      );
    },
  });
}

export function rewind({ status, signal, version }) {
  const remarks = [
    "Its parameters, optimizer state and step count become a new version. Settings and history stay.",
    status.round && "The open round is abandoned.",
    "The version that it replaces is kept for a day.",
  ];
  return ask({
    title: `Rewind to version ${count(version)}?`,
    text: joined(remarks, " "),
    verb: "Rewind",
    danger: true,
    signal,
    async act() {
      const session_id = status.id;
      const undo = labelPath(status.name, `before-rewind-${(await latest(status)).version}`);
      await request(undo, { method: "PUT", body: { session_id, ttl_s: UNDO_S } });
      try {
        await request(sessionPath(status.name, "/rewind"), { method: "POST", body: { session_id, version } });
      } catch (error) {
        // After any other failure, the rewind may have been made.
        if (error.status < 500) await request(undo, { method: "DELETE" }).catch(() => {});
        throw error;
      }
    },
  });
}

function endRound({ status, signal }, action, verb, text) {
  const { number } = status.round;
  return ask({
    title: `${verb} round ${count(number)}?`,
    text,
    verb,
    danger: true,
    signal,
    async act() {
      if ((await latest(status)).round?.number !== number) throw new Error("That round has ended already.");
      const body = { action, base_version: status.version, session_id: status.id };
      await request(sessionPath(status.name, "/round"), { method: "POST", body });
    },
  });
}

export const closeRound = (target) =>
  endRound(
    target,
    "close",
    "Close",
    "Those who are in make the next version, even if they are below min_clients.",
  );

export const abandonRound = (target) =>
  endRound(target, "abandon", "Abandon", "Its contributions are dropped, and the model stays as it is.");

export async function download({ status, version }) {
  await latest(status);
  const query = { version, session_id: status.id };
  // A plain link could not carry the key.
  const file = await request(sessionPath(status.name, "/checkpoint"), { query, file: true });
  const href = URL.createObjectURL(file);
  const suffix = version === undefined ? "" : `-v${version}`;
  h("a", { href, download: `${status.name}${suffix}.safetensors` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function remove({ status, signal }) {
  const { name, id, version } = status;
  return ask({
    title: "Delete this session?",
    text: [
      h("b", named(name)),
      ` and the history of its ${plural(version, "version")} will be gone for good.`,
    ],
    verb: "Delete",
    danger: true,
    signal,
    async act() {
      await latest(status);
      await request(sessionPath(name), { method: "DELETE", query: { id } });
      if (!signal.aborted) location.hash = "";
    },
  });
}
