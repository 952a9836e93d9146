// Elements and numbers. Strings only ever become text nodes or attribute values, never markup.

import { addressOf } from "./address.js";

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter((child) => child || child === 0));
  return node;
}

export const el = (tag, attributes = {}, ...children) =>
  build(document.createElement(tag), attributes, children);

// Edits a part in place, since a replaced element would lose its scroll, focus and selection.
export function fill(id, ...children) {
  const part = document.getElementById(id);
  patch(part, build(part.cloneNode(), {}, children));
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType === Node.TEXT_NODE) {
    // Under a selection, other words would take the place of those that were selected.
    const { isCollapsed, anchorNode, focusNode } = getSelection();
    if (isCollapsed || ![anchorNode, focusNode].includes(shown)) shown.data = fresh.data;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || shown.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (name === "style") shown.style.cssText = fresh.style.cssText; // the only way that our CSP allows
    else if (fresh.hasAttribute(name)) shown.setAttribute(name, fresh.getAttribute(name));
    else shown.removeAttribute(name);
  }
  const spare = new Map([...shown.childNodes].map((child) => [identity(child), []]));
  for (const child of [...shown.childNodes].reverse()) spare.get(identity(child)).push(child);
  const wanted = [...fresh.childNodes].map((child) => {
    const match = spare.get(identity(child))?.pop();
    if (match) patch(match, child);
    return match ?? child;
  });
  for (const child of [...spare.values()].flat()) child.remove();
  let next = shown.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else shown.insertBefore(child, next);
  }
}

// A row that moves, or a figure that changes, would still drop the focus or a selection in it.
export function undisturbed(change) {
  const [selection, focused] = [getSelection(), document.activeElement];
  const ends = () => [[selection.anchorNode, selection.anchorOffset], [selection.focusNode, selection.focusOffset]];
  const before = selection.isCollapsed ? [] : ends();
  change();
  if (document.activeElement !== focused) focused?.focus({ preventScroll: true });
  const moved = before.flat().some((value, index) => value !== ends().flat()[index]);
  if (moved && before.every(([node]) => node.isConnected)) {
    const within = ([node, offset]) => [node, Math.min(offset, node.length ?? node.childNodes.length)];
    selection.setBaseAndExtent(...before.flatMap(within));
  }
}

export const note = (text) => el("p", { class: "quiet" }, text);

// The server puts commands between backticks.
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part));

export const nodeLink = (model, node, attributes = {}, text = node) =>
  el("a", { href: addressOf(model, node), "data-key": node, ...attributes }, text);

export function nodeLinks(model, names, most) {
  const links = names.slice(0, most).flatMap((name, index) => [index > 0 && ", ", nodeLink(model, name)]);
  return [...links, names.length > most && " and others"];
}

export function bar(share, kind) {
  const filled = el("span", { class: kind });
  filled.style.width = `${100 * Math.min(share, 1)}%`;
  return el("span", { class: "bar" }, filled);
}

// A heading that starts with ">" is of a column of numbers. `keys` tell the rows apart.
export function table(headings, keys, rows) {
  const cell = (tag) => (content, column) =>
    el(tag, headings[column].startsWith(">") ? { class: "number" } : {}, content);
  const head = el("tr", {}, headings.map((text) => text.replace(">", "")).map(cell("th")));
  const body = rows.map((row, index) => el("tr", { "data-key": keys[index] }, row.map(cell("td"))));
  return el("div", { class: "scroll", "data-key": "table" }, el("table", {}, el("thead", {}, head), el("tbody", {}, body)));
}

// 64-bit counts arrive as strings.
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const short = (count) => compact.format(Number(count));
export const whole = (count) => Math.round(Number(count)).toLocaleString("en");
export const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
export const sum = (items, read) => items.reduce((total, item) => total + Number(read(item)), 0);

export function someOf(names, most = 4) {
  const more = names.length > most ? ` and ${whole(names.length - most)} more` : "";
  return names.slice(0, most).join(", ") + more;
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}
