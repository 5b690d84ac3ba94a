// Builds elements. A string always becomes a text node, so nothing that users wrote can become markup.

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** `h("a.button", {href}, "text")`. The properties are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

/**
 * Gives `parent` these children. What is equal stays, and with it the focus, selection and scrolling.
 * So a child must not have handlers of its own: an old one would stay too.
 */
export function fill(parent, ...children) {
  patch(parent, h("div", children));
}

function patch(parent, model) {
  const wanted = [...model.childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (node.nodeType === Node.ELEMENT_NODE) patch(old, node);
  });
}

/** A name that a user chose. It wraps and is never cut, since names may differ anywhere. */
export const named = (text) => h("bdi.name", text);

export const card = (title, ...children) => h("section.card", h("h2", title), children);

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);

export const stat = (label, value, detail) =>
  h("div.stat", h("dt", label), h("dd", value, detail && h("small", detail)));

export const filterField = (ariaLabel, oninput) =>
  h("input", { type: "search", placeholder: ariaLabel, ariaLabel, oninput });

/** Whether a name passes a filter field. A hidden field lets all pass. */
export function matcher(field) {
  const wanted = field.hidden ? "" : field.value.trim().toLowerCase();
  return (name) => name.toLowerCase().includes(wanted);
}

export const meter = (value, max, label) => h("progress", { max, value, ariaLabel: label });

/** A heading that starts with "#" makes its column one of numbers. */
export function table(headings, rows) {
  const tagAt = (tag, column) => (headings[column].startsWith("#") ? `${tag}.number` : tag);
  const row = (tag, contents) => {
    const cells = contents.map((content, column) => h(tagAt(tag, column), content));
    return h("tr", cells);
  };
  const titles = headings.map((heading) => named(heading.replace(/^#/, "")));
  const body = rows.map((contents) => row("td", contents));
  return h("div.scroll", h("table", h("thead", row("th", titles)), h("tbody", body)));
}
