// Shows the view that the address names.

import { comparison } from "./comparison.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { importCheckpoint } from "./importing.js";
import { takeKeyFromLink } from "./key.js";
import { startList } from "./list.js";
import { compared, parameters } from "./route.js";
import { session } from "./session.js";
import { startTheme } from "./theme.js";
import { welcome } from "./welcome.js";
import { workers } from "./workers.js";

const NEWEST = 6;
const TICK = "Tick sessions in the list to compare them.";

const main = document.querySelector("main");
let sessions; // undefined until known, and null when they are more than a page
let shown = { identity: null, stop: new AbortController() };

function home() {
  if (sessions === undefined) return ["loading", [], () => []];
  if (sessions === null)
    return ["home", [], () => h("section.welcome", h("h1", "Choose a session"), h("p", TICK))];
  if (!sessions.length) return ["welcome", [], welcome];
  // Rounds and steps would not read well on one axis.
  const stepped = sessions.filter(({ mode }) => !mode);
  const newest = (stepped.length ? stepped : sessions)
    .toSorted((a, b) => b.created - a.created)
    .slice(0, NEWEST);
  const names = newest.map(({ name }) => name).sort();
  return ["home", names, (signal) => comparison("Newest sessions", TICK, names, signal)];
}

/** The view's kind, the sessions in it, and how to make it. */
function wanted() {
  const name = parameters().get("session");
  const names = compared();
  if (parameters().has("workers")) return ["workers", [], workers];
  if (name) return ["session", [name], (signal) => session(name, signal)];
  if (!names.length) return home();
  const title = `Comparing ${plural(names.length, "session")}`;
  return ["comparison", names, (signal) => comparison(title, h("a", { href: "#" }, "Clear"), names, signal)];
}

function show() {
  takeKeyFromLink();
  const [kind, names, make] = wanted();
  const identity = JSON.stringify([kind, names]);
  if (identity === shown.identity) return;
  shown.stop.abort();
  shown = { identity, stop: new AbortController() };
  document.body.dataset.view = kind;
  main.replaceChildren(h("div.stack", make(shown.stop.signal)));
  main.scrollTop = 0;
  document.title = [main.querySelector("h1")?.textContent, "gradwire"].filter(Boolean).join(" · ");
  document.getElementById("to-workers").ariaCurrent = kind === "workers" ? "page" : null;
  document.getElementById("to-sessions").ariaCurrent = kind === "workers" ? null : "page";
}

startTheme(document.getElementById("theme"));
document.getElementById("skip").onclick = () => main.focus();
document.getElementById("import").onclick = importCheckpoint;
addEventListener("hashchange", show);
show();
startList((all) => {
  sessions = all;
  show();
});
