// Makes a session from a checkpoint file.

import { request, sessionPath } from "./api.js";
import { ask } from "./dialog.js";
import { refreshList } from "./list.js";
import { makeSession } from "./naming.js";

function suggestName({ target }) {
  const { name } = target.form.elements;
  if (name.value !== name.defaultValue) return; // The user has typed one.
  name.value = name.defaultValue = target.files[0]?.name.replace(/\.safetensors$/, "") ?? "";
}

export async function importCheckpoint() {
  await ask({
    title: "Import a checkpoint",
    text: "A file from Download or gradwire export becomes a new session, with its state and settings.",
    fields: [
      { label: "File", type: "file", accept: ".safetensors", onchange: suggestName },
      { label: "Name", name: "name", maxLength: 200 },
    ],
    verb: "Import",
    act: (file, typed) =>
      makeSession(typed, (name) => request(sessionPath(name, "/checkpoint"), { method: "PUT", body: file })),
  });
  refreshList();
}
