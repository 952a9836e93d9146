// The row of headline figures.

import { el, note, percent, short, sum, whole } from "./dom.js";
import { capacityOf, stateOf } from "./nodes.js";

const TARGET = 0.6;

const figure = (label, value, detail, kind = "") =>
  el("section", { "data-key": label }, el("h2", {}, label), el("strong", { class: kind }, value), note(detail));

export function figures(pool, isOut) {
  const [recent, queue] = [pool.traffic?.recent, pool.queue];
  const count = (name) => whole(recent?.[name] ?? 0);
  const ready = pool.nodes.filter((node) => stateOf(node) === "ready").length;
  const capacity = sum(pool.nodes, capacityOf);
  const warnings = ["no warnings", "1 warning"][pool.warnings.length] ?? `${pool.warnings.length} warnings`;
  const health = !pool.home ? "warnings unknown" : pool.nodes.length ? warnings : "the pool has no nodes";
  const others = `${count("refused_placements")} refused, ${count("degraded_placements")} degraded, ${count("untokenized_placements")} untokenized`;
  return [
    figure("Hit rate, last minute", ...hitRate(pool, isOut)),
    figure("Requests, last minute", count("placements"), others),
    figure("Nodes ready", `${whole(ready)} of ${whole(pool.nodes.length)}`, health, isOut ? "bad" : ""),
    figure("GPU tokens", short(sum(pool.nodes, (node) => node.cached_tokens)), capacity ? `capacity ${short(capacity)}` : "capacity unknown"),
    queue && figure("Nodes needed", queue.needed_nodes.toFixed(1), `admission ${queue.admission}`),
    (queue?.held > 0 || (queue && queue.admission !== "off")) &&
      figure("Queue", `${whole(queue.held)} queued`, `the longest for ${queue.longest_wait_s.toFixed(1)} s; mean wait ${queue.recent_wait_s.toFixed(1)} s; ${whole(queue.refused)} refused in all`),
  ];
}

function hitRate(pool, isOut) {
  const { hit_rate: rate, placements = 0, refused_placements: refused = 0 } = pool.traffic?.recent ?? {};
  if (rate !== undefined && isOut) return [percent(rate, 1), "of the requests that were placed"];
  if (rate !== undefined) {
    return [percent(rate, 1), `${rate < TARGET ? "below" : "meets"} the ${percent(TARGET)} target`, rate < TARGET ? "fair" : "good"];
  }
  if (!pool.home) return ["–", "unknown"];
  if (isOut || Number(refused) || pool.queue?.held) return ["–", "no request was served"];
  return ["–", Number(placements) ? "no tokens counted" : "no traffic"];
}
