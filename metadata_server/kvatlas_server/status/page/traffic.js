// The buckets that prompt tokens ended in, what changing prompts cost, and what each tenant has used.

import { bar, el, note, percent, short, table, whole } from "./dom.js";

const BUCKETS = [
  ["hit_gpu", "hit", "Cached on the chosen node's GPU"],
  ["hit_cpu", "hit", "Cached in the chosen node's CPU memory"],
  ["hit_disk", "hit", "Cached on the chosen node's disk"],
  ["hit_external", "hit", "Cached in an external store"],
  ["index_error", "miss", "Predicted on the chosen node, but its engine did not find them"],
  ["passed_over", "miss", "Cached on another node, which was too busy or not eligible"],
  ["evicted", "miss", "Placed before, and now cached nowhere"],
  ["invalidated", "miss", "Lost to a change of version or an invalidation"],
  ["never_seen", "new", "New to the pool, or behind a part of the prompt that changed"],
];

export function buckets(tally) {
  if (!Number(tally?.prompt_tokens)) return note("No request has been counted yet.");
  const shown = BUCKETS.filter(([name, kind]) => kind !== "hit" || name === "hit_gpu" || tally.tokens[name] > 0);
  const rows = shown.map(([name, kind, meaning]) => {
    const share = tally.tokens[name] / tally.prompt_tokens;
    return el(
      "li",
      { class: share ? "" : "quiet", "data-bucket": name, "data-key": name },
      el("span", {}, name.replace("_", " ")),
      bar(share, kind),
      el("b", { class: "number" }, percent(share, 1)),
      el("span", { class: "number quiet" }, short(tally.tokens[name])),
      el("small", {}, meaning),
    );
  });
  const reported = Math.min(tally.reported_placements / Math.max(tally.placements, 1), 1);
  const source = reported
    ? `By the engines' own counts, reported so far for ${percent(reported)} of requests.`
    : "As predicted: no router reports its engines' counts.";
  return [el("ul", { class: "buckets" }, rows), note(source)];
}

export function changes(costs) {
  const line = ({ tenant, part, share, tokens_per_hour: tokens }) =>
    el(
      "p",
      { "data-key": `${tenant} ${part}` },
      tenant && `${tenant}: `,
      `${percent(share)} of prompts change`,
      part && [" in ", el("code", {}, part)],
      `, ${short(tokens)} tokens an hour`,
    );
  return costs.length > 0 && [el("h2", {}, "Prompts that differ from their last turn"), ...costs.map(line)];
}

export function tenants(usages) {
  const isPriced = usages.some((usage) => usage.cost !== undefined);
  const cost = (money, seconds) => (isPriced ? money.toFixed(2) : whole(seconds));
  return table(
    ["Tenant", ">Requests", ">At peers", ">Refused", ">Prompt tokens", ">Hit rate", ">Output tokens", ...(isPriced ? [">Cost", ">Saved by hits"] : [">Node seconds", ">Saved by hits"])],
    usages.map((usage) => usage.tenant),
    usages.map((usage) => [
      el("span", { class: "name" }, usage.tenant),
      ...[usage.requests, usage.forwarded, usage.refusals].map(whole),
      short(usage.prompt_tokens),
      percent(usage.cached_tokens / Math.max(usage.prompt_tokens, 1)),
      short(usage.output_tokens),
      cost(usage.cost, usage.node_s),
      cost(usage.saved, usage.saved_node_s),
    ]),
  );
}
