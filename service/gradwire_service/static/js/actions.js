// What can be done to a session. Each takes its status.

import { request, sessionPath } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { sessionLink } from "./route.js";

const rateField = ({ settings }) => ({ label: "Learning rate", value: String(settings.optimizer.lr) });

function withRate(text) {
  const lr = /^\s*(\d+\.?\d*|\.\d+)(e[+-]?\d+)?\s*$/i.test(text) ? Number(text) : NaN;
  if (!Number.isFinite(lr)) throw new Error("A learning rate is a number such as 0.01 or 3e-4.");
  return { optimizer: { lr } };
}

export function changeRate(status) {
  const { schedule, groups } = status.settings;
  const remarks = [
    "It applies from the next step on, unless the client sends a rate with each step.",
    schedule && "The schedule multiplies it.",
    groups?.length > 0 && "A group with a rate of its own keeps that.",
  ];
  return ask({
    title: "Change the learning rate",
    text: remarks.filter(Boolean).join(" "),
    fields: [rateField(status)],
    verb: "Apply",
    act: (rate) => request(sessionPath(status.name), { method: "PATCH", body: withRate(rate) }),
  });
}

export function fork(status) {
  return ask({
    title: "Fork this session",
    text: "The fork starts with this session's parameters, optimizer state and settings.",
    fields: [{ label: "Name", value: `${status.name}-fork` }, rateField(status)],
    verb: "Fork",
    async act(typed, rate) {
      const name = typed.trim();
      try {
        await request(sessionPath(status.name, "/fork"), {
          method: "POST",
          body: { name, ...withRate(rate) },
        });
      } catch (error) {
        throw error.code === "already_exists" ? new Error("A session has that name already.") : error;
      }
      location.hash = sessionLink(name);
    },
  });
}

export async function download({ name }) {
  // A plain link could not carry the key.
  const file = await (await request(sessionPath(name, "/checkpoint"))).blob();
  const href = URL.createObjectURL(file);
  h("a", { href, download: `${name}.safetensors` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function remove({ name, id, version }) {
  return ask({
    title: "Delete this session?",
    text: [
      h("b", h("bdi", name)),
      ` and the history of its ${plural(version, "version")} will be gone for good.`,
    ],
    verb: "Delete",
    danger: true,
    async act() {
      // By its id, so that a session which took the name while this was open is spared.
      await request(sessionPath(name), { method: "DELETE", query: { id } });
      location.hash = "";
    },
  });
}
