// What a server with no sessions shows.

import { h } from "./dom.js";
import { joined } from "./format.js";
import { importCheckpoint } from "./importing.js";
import { storedKey } from "./key.js";

function command(text) {
  const block = h("pre", text);
  const onclick = ({ target }) => {
    // The clipboard API is missing from a page that came over plain HTTP.
    getSelection().selectAllChildren(block);
    target.textContent = document.execCommand("copy") ? "Copied" : "Copy";
  };
  return h("div.command", block, h("button", { onclick }, "Copy"));
}

export function welcome() {
  const root = new URL(".", location).href.replace(/\/$/, "");
  const authorization = storedKey() && '-H "Authorization: Bearer $GRADWIRE_API_KEY"';
  const curl = (flags, path, body) =>
    joined([`curl ${flags}${root}/v1/sessions/${path}`, authorization, `-d '${body}'`], " \\\n  ");
  const create = curl(
    "-X PUT ",
    "demo",
    '{"optimizer": {"name": "adam", "lr": 0.1}, "parameters": {"w": [1, 2]}}',
  );
  const step = curl("", "demo/step", '{"gradients": {"w": [0.5, -1]}, "metrics": {"loss": 2.5}}');
  return h(
    "section.welcome",
    h("h1", "No sessions yet"),
    h("p", "A session is a named optimizer that keeps its state on this server. Make one, and take a step:"),
    command(`${create}\n${step}`),
    h(
      "p",
      "Or watch several optimizers and federated runs train a small network. ",
      "If you started the server with ",
      h("code", "make serve"),
      ", run this in the same folder:",
    ),
    command(`PATH="$PATH:.venv-serve/bin" gradwire demo --url ${root}`),
    storedKey() && h("p", "Both need the key in ", h("code", "GRADWIRE_API_KEY"), "."),
    h("p", h("button", { onclick: importCheckpoint }, "Import a checkpoint")),
  );
}
