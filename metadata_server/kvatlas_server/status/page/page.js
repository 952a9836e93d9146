// Fetches the status and the history every few seconds, and shows the pool that the address names.

import { addressOf, named } from "./address.js";
import { clock } from "./charts.js";
import { duration, el, fill, nodeLinks, note, prose, someOf, table, undisturbed, whole } from "./dom.js";
import { figures } from "./figures.js";
import { onChoice, showHistory } from "./history.js";
import { nodes, onListAll, states } from "./nodes.js";
import { buckets, changes, tenants } from "./traffic.js";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 10000;
const RESTART_NOTICE_MS = 600_000;
const HOLDERS = 4; // more are folded away

let status = null;
let heardAt = null;
let trouble = ""; // why the last fetch of the status failed
let past = { address: null, history: null };
const counting = new Map(); // by pool: who counts, how much so far, and when that last started over

const outagesOf = (pool) => pool.warnings.filter((each) => each.outage);

function notice(pool) {
  const { model } = named();
  const age = heardAt ? ` These figures are ${duration((Date.now() - heardAt) / 1000)} old.` : "";
  if (trouble) return trouble + age;
  if (!pool && model) return `No node serves the model "${model}", so all requests for it fail.`;
  if (!pool) return "No agent has connected yet. Start one beside each engine: `kvatlas agent --engine-url URL`";
  if (!pool.home) return "The server that places this pool's requests did not answer, so its traffic is not shown.";
  const { restartedAt } = counting.get(pool.model);
  if (!(Date.now() - restartedAt < RESTART_NOTICE_MS)) return "";
  return `The counts and the history started over at ${clock(restartedAt / 1000)}: the server ${pool.home} restarted or took over.`;
}

function noteRestarts() {
  for (const { model, home, traffic } of status.pools.filter((pool) => pool.home)) {
    const [before, placements] = [counting.get(model), Number(traffic.total.placements)];
    const isOver = before && (before.home !== home || placements < before.placements);
    counting.set(model, { home, placements, restartedAt: isOver ? Date.now() : before?.restartedAt });
  }
}

function show() {
  const pools = status?.pools ?? [];
  const pool = pools.find((each) => each.model === named().model);
  fill("notice", named().model && !trouble ? notice(pool) : prose(notice(pool)));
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
  const { recent, total } = pool.traffic ?? {};
  const [isIdle, isOut] = [!Number(recent?.prompt_tokens), outagesOf(pool).length > 0];
  document.getElementById("pool").classList.toggle("out", isOut);
  fill("warnings", pool.warnings.map((each) => warning(pool.model, each)));
  fill("figures", figures(pool, isOut));
  showHistory(pool, past.address === location.hash ? past.history : null);
  fill("span", isIdle ? "total" : "last minute");
  fill("buckets", buckets(isIdle ? total : recent));
  fill("changes", changes(pool.changes));
  fill("states", states(pool));
  fill("nodes", nodes(pool));
  fill("tenants", tenants(pool.tenants));
  document.getElementById("tenants").parentElement.hidden = !pool.tenants.length;
  fill("prefixes", prefixes(pool));
}

function outage(pool) {
  const [{ message, remedy }] = outagesOf(pool);
  const name = el("a", { href: addressOf(pool.model) }, pool.model);
  return el("p", { "data-key": pool.model }, el("b", {}, "Outage in ", name, ": "), message, " ", prose(remedy));
}

function tab(pool, isCurrent) {
  const count = pool.warnings.length;
  const badge = count > 0 && el("b", {}, `${whole(count)} warning${count === 1 ? "" : "s"}`);
  return el("a", { href: addressOf(pool.model), "data-key": pool.model, "aria-current": isCurrent }, el("span", {}, pool.model), badge);
}

function members(pool) {
  const silent = status.members.filter((member) => !member.answered).map((member) => member.address);
  const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  const facts = [counted(status.members.length, "server")];
  if (pool?.shards.length > 1) facts.push(counted(pool.shards.length, "shard"));
  if (pool?.home && status.members.length > 1) facts.push(`home ${pool.home}`);
  return [facts.join(" · "), silent.length > 0 && el("b", { class: "state bad" }, `no answer from ${someOf(silent)}`)];
}

function warning(model, { kind, message, remedy, outage: grave, nodes: names }) {
  return el(
    "div",
    { class: grave ? "warning grave" : "warning", "data-kind": kind, "data-key": kind },
    el("p", {}, el("b", {}, prose(message)), " ", el("code", { class: "quiet" }, kind)),
    names.length > 0 && el("p", {}, "Nodes: ", nodeLinks(model, names, 8)),
    el("p", { "data-key": "remedy" }, prose(remedy)),
  );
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

async function fetchJson(path) {
  // A relative address would inherit a password typed into the page's own, which fetch refuses.
  const address = new URL(path, location.origin + location.pathname);
  const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw Object.assign(new Error(`HTTP ${response.status}`), { status: response.status });
  return response.json();
}

async function fetchStatus() {
  try {
    [status, heardAt, trouble] = [await fetchJson("status.json"), Date.now(), ""];
  } catch (error) {
    const refused = "The server no longer accepts this browser's token. Reload the page, and give a viewer token as the password.";
    trouble = error.status === 401 ? refused : `The server does not answer (${error.message}).`;
    return;
  }
  noteRestarts();
  // From now on the address names the pool, so the view stays on it whichever pools come and go.
  const first = status.pools.find((pool) => outagesOf(pool).length) ?? status.pools[0];
  if (first && !named().model) history.replaceState(null, "", addressOf(first.model));
}

// If this fails, the last history stays. The status says what is wrong.
async function fetchHistory() {
  const address = location.hash;
  if (!status?.pools.some((pool) => pool.model === named().model)) return;
  const fetched = await fetchJson(`history.json?${new URLSearchParams(named())}`).catch(() => null);
  if (fetched && address === location.hash) past = { address, history: fetched };
}

const redraw = () => undisturbed(show);

async function refresh() {
  try {
    if (status && document.hidden) return;
    await fetchStatus();
    if (!trouble) await fetchHistory();
    redraw();
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}

addEventListener("resize", () => status && redraw());
addEventListener("hashchange", async () => {
  if (named().node) document.getElementById("history").scrollIntoView({ block: "nearest" });
  if (trouble) redraw();
  await fetchHistory();
  redraw();
});
onChoice(redraw);
onListAll(redraw);
refresh();
