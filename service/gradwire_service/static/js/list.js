// The sessions, a page at a time: the server searches and pages, so their number does not matter.

import { json, now } from "./api.js";
import { fill, h } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { poll } from "./poll.js";
import { compared, comparisonLink, parameters, sessionLink } from "./route.js";

const PAGE = 100;
const LIVE_S = 6;
const TYPING_MS = 150;

const [search, list, summary, previous, next] = ["search", "sessions", "count", "previous", "next"].map(
  (id) => document.getElementById(id),
);
let cursors = [""];
let page = { sessions: [], next: null };
let rows = new Map();
let hurry;

/** Shows a change at once. */
export const refreshList = () => hurry();

function makeRow(name) {
  const box = h("input", { type: "checkbox", ariaLabel: `Compare ${name}`, title: "Compare" });
  box.onchange = () => {
    const others = compared().filter((other) => other !== name);
    location.hash = comparisonLink(box.checked ? [...others, name] : others);
  };
  const link = h("a", { href: sessionLink(name), title: name });
  return { box, link, item: h("li", h("label", box), link) };
}

function draw() {
  const [open, ticked, old] = [parameters().get("session"), compared(), rows];
  rows = new Map(page.sessions.map(({ name }) => [name, old.get(name) ?? makeRow(name)]));
  for (const [name, { item }] of old) if (!rows.has(name)) item.remove();
  page.sessions.forEach((session, index) => {
    const { box, link, item } = rows.get(session.name);
    const age = now() - session.updated;
    box.checked = ticked.includes(session.name);
    link.ariaCurrent = session.name === open ? "page" : null;
    fill(
      link,
      h("bdi.name", session.name),
      age < LIVE_S ? h("span.live", "live") : h("span.age", duration(age)),
      h(
        "span.about",
        [session.damaged ? "damaged" : session.optimizer, session.mode, `v${count(session.version)}`].filter(Boolean).join(" · "),
      ),
    );
    if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
  });
}

async function load(onPage) {
  const query = () => ({ search: search.value.trim(), after: cursors.at(-1), limit: PAGE });
  const asked = query();
  const answer = await json("sessions", { query: asked });
  if (JSON.stringify(asked) !== JSON.stringify(query())) return;
  page = answer;
  const [before, shown] = [(cursors.length - 1) * PAGE, page.sessions.length];
  const paged = before > 0 || page.next !== null;
  const whole = shown || !asked.search ? plural(shown, "session") : "No name holds that";
  fill(summary, paged ? `${count(before + 1)}–${count(before + shown)}` : whole);
  previous.hidden = next.hidden = !paged;
  previous.disabled = before === 0;
  next.disabled = page.next === null;
  draw();
  if (!asked.search) onPage(paged ? null : page.sessions);
}

function turnTo(newCursors) {
  cursors = newCursors;
  page.next = null;
  list.scrollTop = 0;
  hurry();
}

function moveFocus(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const stops = [search, ...list.querySelectorAll(event.target.type === "checkbox" ? "input" : "a")];
  if (!step || !stops.includes(event.target)) return;
  event.preventDefault();
  stops[stops.indexOf(event.target) + step]?.focus();
}

/** `onPage` gets all the sessions, or null when they are more than a page. */
export function startList(onPage) {
  let typing;
  hurry = poll(() => load(onPage), 2000);
  search.oninput = () => {
    cursors = [""];
    previous.disabled = next.disabled = true; // they belong to the last search
    clearTimeout(typing);
    typing = setTimeout(hurry, TYPING_MS);
  };
  next.onclick = () => page.next !== null && turnTo([...cursors, page.next]);
  previous.onclick = () => cursors.length > 1 && turnTo(cursors.slice(0, -1));
  search.closest("aside").onkeydown = moveFocus;
  addEventListener("hashchange", draw);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.closest("input:not([type=checkbox]), dialog")) return;
    event.preventDefault();
    search.focus();
  });
}
