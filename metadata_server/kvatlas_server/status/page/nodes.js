// A pool's nodes: a table for a few, and for many a map of them all above those worth a look.

import { bar, el, nodeLink, note, percent, prose, short, sum, table, whole } from "./dom.js";

const MOST_ROWS = 16;
const NOTABLE_ROWS = 8;
const SHADES = 5;

let listsAll = false;

export function onListAll(redraw) {
  document.getElementById("nodes").addEventListener("click", ({ target }) => {
    if (target.id !== "list-all") return;
    listsAll = !listsAll;
    redraw();
  });
}

export const stateOf = (node) => node.state.replace("NODE_STATE_", "").toLowerCase();
export const capacityOf = (node) => Number(node.load?.capacity_tokens ?? 0);

// The engine's count is a second old, but includes requests that bypass kvatlas.
const requestsOn = (node) =>
  Math.max(node.bookings, (node.load?.running ?? 0) + (node.load?.waiting ?? 0));

const TAKING_TRAFFIC = ["ready", "incomplete", "syncing"];
const severity = (node) =>
  stateOf(node) === "ready" ? "good" : [...TAKING_TRAFFIC, "draining"].includes(stateOf(node)) ? "fair" : "bad";

export function states(pool) {
  const counts = new Map();
  for (const node of pool.nodes) counts.set(stateOf(node), (counts.get(stateOf(node)) ?? 0) + 1);
  const sorted = [...counts].sort((a, b) => b[1] - a[1]);
  return sorted.map(([state, count]) => `${whole(count)} ${state}`).join(" · ");
}

export function nodes(pool) {
  const placed = new Map(Object.entries(pool.traffic?.recent_placements ?? {}));
  const all = Math.max(sum([...placed.values()], (count) => count), 1);
  const share = (node) => (placed.get(node.node) ?? 0) / all;
  if (!pool.nodes.length) return note("The pool has no nodes. Requests wait for one, and fail if none comes.");
  if (pool.nodes.length <= MOST_ROWS) return rows(pool.nodes, pool, share);

  const rank = { bad: 2, fair: 1, good: 0 };
  const byShare = [...pool.nodes].sort((a, b) => share(b) - share(a) || requestsOn(b) - requestsOn(a));
  const warnedOf = new Set(pool.warnings.flatMap((warning) => warning.nodes));
  const troubled = byShare
    .filter((node) => severity(node) !== "good" || warnedOf.has(node.node))
    .sort((a, b) => rank[severity(b)] - rank[severity(a)])
    .slice(0, NOTABLE_ROWS);
  const busiest = byShare.filter((node) => !troubled.includes(node)).slice(0, NOTABLE_ROWS / 2);
  const mostRequests = Math.max(SHADES - 1, ...pool.nodes.map(requestsOn));
  const mostCached = Math.max(1, ...pool.nodes.map((node) => Number(node.cached_tokens)));
  const fullness = (node) => node.cached_tokens / (capacityOf(node) || mostCached);
  const fullest = pool.nodes.every(capacityOf) ? "full" : short(mostCached);
  return [
    el(
      "div",
      { class: "maps" },
      map(pool, "load", "Requests running or waiting", whole(mostRequests), (node) => requestsOn(node) / mostRequests),
      map(pool, "cache", "GPU tokens", fullest, fullness),
    ),
    el(
      "p",
      { class: "legend quiet" },
      "One square a node; choose one for its name and history.",
      [el("i", { class: "fair" }), "incomplete, syncing or draining"],
      [el("i", { class: "bad" }), "down, stale, silent or ejected"],
    ),
    el(
      "p",
      { class: "quiet", "data-key": "listed" },
      !listsAll && "Listed are nodes in trouble, then the busiest. ",
      el("button", { id: "list-all", type: "button" }, listsAll ? "List fewer" : `List all ${whole(pool.nodes.length)}`),
    ),
    rows(listsAll ? pool.nodes : [...troubled, ...busiest], pool, share),
  ];
}

function map(pool, kind, title, most, level) {
  const square = (classes) => el("i", { class: classes });
  const squares = pool.nodes.map((node) => {
    const shade = Math.ceil(Math.min(level(node), 1) * (SHADES - 1));
    const facts = `${requestsOn(node)} requests, ${short(node.cached_tokens)} GPU tokens`;
    const title = `${node.node}: ${stateOf(node)}, ${facts}`;
    return nodeLink(pool.model, node.node, { title, tabindex: -1 }, square(`shade${shade} ${severity(node)}`));
  });
  const scale = Array.from({ length: SHADES }, (_, shade) => square(`shade${shade}`));
  const legend = el("span", { class: "legend quiet" }, "0", scale, most);
  return el("figure", { class: kind }, el("figcaption", {}, title, legend), el("div", { class: "map" }, squares));
}

function rows(shown, pool, share) {
  const largestShare = Math.max(...pool.nodes.map(share), 2 / pool.nodes.length);
  const digits = pool.nodes.length > MOST_ROWS ? 1 : 0;
  const gauge = (level, kind, text) => el("span", { class: "gauge" }, bar(level, kind), text);
  const cache = (node) =>
    capacityOf(node)
      ? gauge(node.cached_tokens / capacityOf(node), "cache", `${short(node.cached_tokens)} of ${short(capacityOf(node))}`)
      : short(node.cached_tokens);
  const count = (node, name) => (node.load ? whole(node.load[name]) : "–");
  return table(
    ["Node", "State", "Share", ">In flight", ">Running", ">Waiting", ">Queued tokens", "GPU tokens", "Version", ""],
    shown.map((node) => node.node),
    shown.map((node) => [
      nodeLink(pool.model, node.node, { class: "name" }),
      el("span", { class: `state ${severity(node)}` }, stateOf(node)),
      gauge(share(node) / Math.min(largestShare, 1), "load", percent(share(node), digits)),
      whole(node.bookings),
      count(node, "running"),
      count(node, "waiting"),
      whole(node.queued_tokens),
      cache(node),
      el("span", { class: "name" }, node.version + (node.serving ? "" : " (not serving)")),
      node.reason ? el("small", { class: "reason" }, prose(node.reason)) : null,
    ]),
  );
}
