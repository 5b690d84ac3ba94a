// Shows the view that the address names.

import { comparison } from "./comparison.js";
import { h } from "./dom.js";
import { joined, plural } from "./format.js";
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

function newestNames() {
  // Rounds and steps would not read well on one axis.
  const stepped = sessions.filter(({ mode }) => !mode);
  const newestFirst = (stepped.length ? stepped : sessions).toSorted((a, b) => b.created - a.created);
  const names = newestFirst.slice(0, NEWEST).map(({ name }) => name);
  return names.sort();
}

const chooser = () => h("section.welcome", h("h1", "Choose a session"), h("p", TICK));

function home() {
  if (sessions === undefined) return { kind: "loading", make: () => [] };
  if (sessions === null) return { kind: "home", make: chooser };
  if (!sessions.length) return { kind: "welcome", make: welcome };
  const names = newestNames();
  return { kind: "home", names, make: (signal) => comparison("Newest sessions", TICK, names, signal) };
}

/** The view's `kind`, the `names` of the sessions in it, and how to `make` it. */
function wanted() {
  const name = parameters().get("session");
  const names = compared();
  if (parameters().has("workers")) return { kind: "workers", make: workers };
  if (name) return { kind: "session", names: [name], make: (signal) => session(name, signal) };
  if (!names.length) return home();
  const title = `Comparing ${plural(names.length, "session")}`;
  const make = (signal) => comparison(title, h("a", { href: "#" }, "Clear"), names, signal);
  return { kind: "comparison", names, make };
}

function show() {
  takeKeyFromLink();
  const { kind, names, make } = wanted();
  const identity = JSON.stringify([kind, names]);
  if (identity === shown.identity) return;
  shown.stop.abort();
  shown = { identity, stop: new AbortController() };
  document.body.dataset.view = kind;
  main.replaceChildren(h("div.stack", make(shown.stop.signal)));
  main.scrollTop = 0;
  document.title = joined([main.querySelector("h1")?.textContent, "gradwire"], " · ");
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
