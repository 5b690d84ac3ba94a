// The sessions, a page at a time: the server searches and pages, so their number does not matter.

import { request } from "./api.js";
import { fill, h, named } from "./dom.js";
import { count, duration, joined, plural } from "./format.js";
import { poll } from "./poll.js";
import { compared, comparisonLink, parameters, sessionLink } from "./route.js";
import { now } from "./time.js";

const PAGE = 100;
const LIVE_S = 6;
const TYPING_MS = 150;

const search = document.getElementById("search");
const list = document.getElementById("sessions");
const summary = document.getElementById("count");
const previous = document.getElementById("previous");
const next = document.getElementById("next");

// `wanted` is what the user asked for last, and `shown` what the page in the list answers.
let wanted = { search: "", cursors: [""] };
let shown = null;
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
  const link = h("a", { href: sessionLink(name) });
  link.onkeydown = (event) => {
    if (event.key !== " ") return;
    event.preventDefault();
    box.click();
  };
  return { box, link, item: h("li", h("label", box), link) };
}

function about({ damaged, optimizer, mode, version }) {
  return joined([damaged ? "damaged" : optimizer, mode, `v${count(version)}`], " · ");
}

function draw() {
  const open = parameters().get("session");
  const ticked = compared();
  const old = rows;
  rows = new Map(page.sessions.map(({ name }) => [name, old.get(name) ?? makeRow(name)]));
  for (const [name, { item }] of old) if (!rows.has(name)) item.remove();
  page.sessions.forEach((session, index) => {
    const { box, link, item } = rows.get(session.name);
    const age = now() - session.updated;
    box.checked = ticked.includes(session.name);
    link.ariaCurrent = session.name === open ? "page" : null;
    fill(
      link,
      named(session.name),
      age < LIVE_S ? h("span.live", "live") : h("span.age", duration(age)),
      h("span.about", about(session)),
    );
    if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
  });
}

const isPaged = () => shown.cursors.length > 1 || page.next !== null;

function drawFooter() {
  const before = (shown.cursors.length - 1) * PAGE;
  const length = page.sessions.length;
  const paged = isPaged();
  const whole = length || !shown.search ? plural(length, "session") : "No name holds that";
  fill(summary, paged ? `${count(before + 1)}–${count(before + length)}` : whole);
  previous.hidden = next.hidden = !paged;
  previous.disabled = before === 0;
  next.disabled = page.next === null;
}

async function load(onPage) {
  const asked = wanted;
  const query = { search: asked.search, after: asked.cursors.at(-1), limit: PAGE };
  const answer = await request("sessions", { query });
  if (asked !== wanted) return;
  if (!answer.sessions.length && asked.cursors.length > 1) {
    turnTo(asked.cursors.slice(0, -1)); // This page's sessions have been deleted.
    return;
  }
  if (asked !== shown) list.scrollTop = 0;
  shown = asked;
  page = answer;
  draw();
  drawFooter();
  if (!asked.search) onPage(isPaged() ? null : page.sessions);
}

function turnTo(cursors) {
  wanted = { search: wanted.search, cursors };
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
    if (search.value.trim() === wanted.search) return;
    wanted = { search: search.value.trim(), cursors: [""] };
    previous.disabled = next.disabled = true; // They belong to the last search.
    clearTimeout(typing);
    typing = setTimeout(hurry, TYPING_MS);
  };
  next.onclick = () => turnTo([...shown.cursors, page.next]);
  previous.onclick = () => turnTo(shown.cursors.slice(0, -1));
  search.closest("aside").onkeydown = moveFocus;
  addEventListener("hashchange", draw);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.closest("input:not([type=checkbox]), dialog")) return;
    event.preventDefault();
    search.focus();
  });
}
