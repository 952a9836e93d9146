// Fetches the status every few seconds, and shows the pool that the address names after its "#".

import { duration, el, fill, note, percent, short, someOf, sum, table, undisturbed, whole } from "./dom.js";
import { capacityOf, nodes, stateOf, states } from "./nodes.js";
import { TARGET, buckets, chart } from "./traffic.js";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;
const HOLDERS = 4; // more are folded away

let status = null;
let heardAt = null;
let trouble = ""; // why the last fetch failed

const link = (pool) => `#${encodeURIComponent(pool.model)}`;

const outagesOf = (pool) => pool.warnings.filter((each) => each.outage);

function namedModel() {
  try {
    return decodeURIComponent(location.hash.slice(1));
  } catch {
    return location.hash.slice(1); // typed by hand, with a bare "%"
  }
}

function notice(pool) {
  const age = heardAt ? ` These figures are ${duration((Date.now() - heardAt) / 1000)} old.` : "";
  if (trouble) return `The server does not answer (${trouble}).${age}`;
  if (!pool && namedModel()) return `No node serves the model "${namedModel()}".`;
  if (!pool) return "No agent has connected yet. Start one beside each engine: kvatlas agent --engine-url URL";
  return pool.home ? "" : "The server that places this pool's requests did not answer, so its traffic is not shown.";
}

function show() {
  const pools = status?.pools ?? [];
  const pool = namedModel() ? pools.find((each) => each.model === namedModel()) : pools[0];
  fill("notice", notice(pool));
  document.getElementById("notice").hidden = !notice(pool);
  document.getElementById("pool").hidden = !pool;
  document.body.classList.toggle("old", Boolean(trouble));
  const failing = pools.filter((each) => outagesOf(each).length);
  document.title = failing.length ? "Outage · kvatlas" : "kvatlas";
  fill("outages", failing.map(outage));
  fill("pools", pools.map((each) => tab(each, each === pool)));
  if (status) fill("members", members(pool));
  if (pool) showPool(pool);
}

function showPool(pool) {
  const { recent, total, history = [] } = pool.traffic ?? {};
  const isIdle = !Number(recent?.prompt_tokens);
  document.getElementById("pool").classList.toggle("out", outagesOf(pool).length > 0);
  fill("warnings", pool.warnings.map(warning));
  fill("figures", figures(pool, recent));
  fill("chart", chart(history, document.getElementById("chart").clientWidth));
  fill("span", isIdle ? "total" : "last minute");
  fill("buckets", buckets(isIdle ? total : recent));
  fill("states", states(pool));
  fill("nodes", nodes(pool));
  fill("prefixes", prefixes(pool));
}

function outage(pool) {
  const name = el("a", { href: link(pool) }, pool.model);
  return el("p", { "data-key": pool.model }, el("b", {}, "Outage in ", name, ": "), outagesOf(pool)[0].message);
}

function tab(pool, isCurrent) {
  const badge = pool.warnings.length > 0 && el("b", { title: "Warnings" }, whole(pool.warnings.length));
  return el("a", { href: link(pool), "data-key": pool.model, "aria-current": isCurrent }, el("span", { class: "name" }, pool.model), badge);
}

function members(pool) {
  const silent = status.members.filter((member) => !member.answered).map((member) => member.address);
  const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  const facts = [counted(status.members.length, "server")];
  if (pool?.shards.length > 1) facts.push(counted(pool.shards.length, "shard"));
  if (pool?.home && status.members.length > 1) facts.push(`home ${pool.home}`);
  return [facts.join(" · "), silent.length > 0 && el("b", { class: "state bad" }, `no answer from ${someOf(silent)}`)];
}

function warning({ kind, message, remedy, outage: grave, nodes: names }) {
  return el(
    "div",
    { class: grave ? "warning grave" : "warning", "data-kind": kind, "data-key": kind },
    el("p", {}, el("b", {}, message), " ", el("code", {}, kind)),
    names.length > 0 && el("p", {}, `Nodes: ${someOf(names, 8)}`),
    el("p", {}, remedy),
  );
}

function figures(pool, recent) {
  const figure = (label, value, detail, kind = "") =>
    el("section", {}, el("h2", {}, label), el("strong", { class: kind }, value), note(detail));
  const [rate, queue] = [recent?.hit_rate, pool.queue];
  const ready = pool.nodes.filter((node) => stateOf(node) === "ready").length;
  const capacity = sum(pool.nodes, capacityOf);
  const warnings = ["no warnings", "1 warning"][pool.warnings.length] ?? `${pool.warnings.length} warnings`;
  const [refused, degraded] = [Number(recent?.refused_placements ?? 0), Number(recent?.degraded_placements ?? 0)];
  const isOut = outagesOf(pool).length > 0;
  const verdict = isOut
    ? ["of the requests that were placed", ""]
    : [`${rate < TARGET ? "below" : "meets"} the ${percent(TARGET)} target`, rate < TARGET ? "fair" : "good"];
  return [
    rate === undefined
      ? figure("Hit rate, last minute", "–", Number(recent?.placements ?? 0) ? "no tokens counted" : "no traffic")
      : figure("Hit rate, last minute", percent(rate, 1), ...verdict),
    figure("Requests, last minute", whole(recent?.placements ?? 0), `${whole(refused)} refused, ${whole(degraded)} degraded, ${whole(recent?.untokenized_placements ?? 0)} untokenized`),
    figure("Nodes ready", `${whole(ready)} of ${whole(pool.nodes.length)}`, pool.home ? warnings : "warnings unknown", isOut ? "bad" : ""),
    figure("GPU tokens", short(sum(pool.nodes, (node) => node.cached_tokens)), capacity ? `capacity ${short(capacity)}` : "capacity unknown"),
    queue && figure("Nodes needed", queue.needed_nodes.toFixed(1), `admission ${queue.admission}`),
    (queue?.held > 0 || (queue && queue.admission !== "off")) &&
      figure("Queue", `${whole(queue.held)} held`, `the longest for ${queue.longest_wait_s.toFixed(1)} s; mean wait ${queue.recent_wait_s.toFixed(1)} s; ${whole(queue.refused)} refused in all`),
  ].filter(Boolean);
}

function prefixes(pool) {
  if (!pool.prefixes.length) return note("No prefix has been reused yet.");
  return table(
    ["Key", ">Tokens", ">Hits", ">Tokens saved a second, over 5 min", ">Last hit", "Held by"],
    pool.prefixes.map((prefix) => prefix.key),
    pool.prefixes.map((prefix) => [
      el("code", {}, BigInt(prefix.key).toString(16).padStart(16, "0")),
      whole(prefix.tokens),
      whole(prefix.hits),
      whole(prefix.saved_tokens_per_s),
      `${duration(prefix.idle_s)} ago`,
      holders(prefix.holders),
    ]),
  );
}

function holders(names) {
  if (names.length <= HOLDERS) return names.join(", ") || el("span", { class: "quiet" }, "no node");
  return el("details", {}, el("summary", {}, someOf(names, HOLDERS)), names.slice(HOLDERS).join(", "));
}

async function fetchStatus() {
  // A relative address would inherit a password typed into the page's own, which fetch refuses.
  const address = new URL("status.json", location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

async function refresh() {
  try {
    if (status && document.hidden) return;
    try {
      [status, heardAt, trouble] = [await fetchStatus(), Date.now(), ""];
    } catch (error) {
      trouble = error.message;
    }
    undisturbed(show);
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

for (const event of ["hashchange", "resize"]) addEventListener(event, () => status && undisturbed(show));
refresh();
