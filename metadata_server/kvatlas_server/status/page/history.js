// The last hour of a pool or of one node: its charts, and a list of what happened.

import { addressOf, named } from "./address.js";
import { clock, draw } from "./charts.js";
import { el, fill, nodeLinks, note, prose } from "./dom.js";

const [SHORTEST_S, LONGEST_S] = [60, 3600];

export function showHistory(pool, history) {
  const { node } = named();
  const names = new Set([...pool.nodes.map((each) => each.node), ...(history?.nodes ?? []), node]);
  const option = (name) => el("option", { value: name, "data-key": name }, name || "the whole pool");
  fill("node", [...names.add("")].sort().map(option));
  document.getElementById("node").value = node;
  document.querySelector(".charts").hidden = !history;
  fill("counted", note(history ? counted(pool) : "The history has not arrived."));
  fill("events", history && events(pool.model, history.events));
  if (!history) return;
  const began = Math.min(history.pool.ended_s[0] ?? Infinity, ...history.events.map((each) => each.began_s));
  const sinceStart = Math.min(Math.max(history.now_s - began + history.interval_s, SHORTEST_S), LONGEST_S);
  draw(history, Number(document.getElementById("period").value) || sinceStart);
}

export function onChoice(redraw) {
  document.getElementById("period").addEventListener("change", redraw);
  document.getElementById("node").addEventListener("change", ({ target }) => {
    location.hash = addressOf(named().model, target.value);
  });
}

function counted({ home, traffic }) {
  if (!traffic?.since_s) return "No request has been counted yet.";
  const since = new Date(traffic.since_s * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" });
  return `Counted by the server ${home} since ${since}. The counts start over when it restarts or another takes over.`;
}

function events(model, happened) {
  if (!happened.length) return note("Nothing in the last hour.");
  const rows = happened.map(({ kind, message, nodes, began_s: began, ended_s: ended, outage }) => {
    const until = kind !== "state" && [" to ", ended === undefined ? "now" : el("time", {}, clock(ended))];
    const sort = kind === "state" ? "plain" : outage ? "bad" : "fair";
    return el(
      "li",
      { class: sort, "data-kind": kind, "data-key": message },
      el("span", { class: "quiet" }, el("time", {}, clock(began)), until),
      el("span", {}, prose(message), nodes.length > 0 && [" History of ", ...nodeLinks(model, nodes, 4)]),
    );
  });
  return el("ul", { class: "events" }, rows);
}
