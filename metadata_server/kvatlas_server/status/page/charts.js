// The three charts of the history, drawn by uPlot, with the pool's events marked on them.

import { percent } from "./dom.js";

const HEIGHT = 190;
const POINTS = 120;
const CAUSES = ["new", "changed", "evicted", "passed_over", "invalidated"];
const DASHED = { dash: [5, 4], width: 1.5 };

const color = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const time = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${Number((ms / 1000).toPrecision(3))} s`);
const tokensOf = (bin) => CAUSES.reduce((total, cause) => total + bin[`${cause}_tokens`], bin.hit_tokens);
const shareOf = (name) => (bin) => (tokensOf(bin) ? bin[name] / tokensOf(bin) : null);
const median = (bin) => (bin.first_tokens ? bin.waited_ms / bin.first_tokens : null);

// A line that is `ofPool` is drawn only beside a node's own.
const CHARTS = {
  "first-token": {
    format: time,
    lines: [
      { label: "median", hue: "load", read: median },
      { label: "p90", hue: "miss", read: (bin) => (bin.first_tokens ? bin.p90_ms : null) },
      { label: "pool's median", hue: "quiet", read: median, ofPool: true },
    ],
  },
  "hit-rate": {
    format: percent,
    top: 1,
    lines: [
      { label: "hits", hue: "hits", read: shareOf("hit_tokens") },
      { label: "pool's hits", hue: "quiet", read: shareOf("hit_tokens"), ofPool: true },
    ],
  },
  misses: {
    format: percent,
    lines: CAUSES.map((cause) => ({ label: cause.replace("_", " "), hue: cause, read: shareOf(`${cause}_tokens`) })),
  },
};

const plots = new Map();
let shown = { events: [], from: 0, to: 0 };

export function draw(history, periodS) {
  const step = history.interval_s * Math.ceil(periodS / history.interval_s / POINTS);
  const last = Math.floor(history.now_s / step) + 1;
  const ends = Array.from({ length: Math.ceil(periodS / step) + 1 }, (_, back) => (last - back) * step).reverse();
  const [ofPool, ofNode] = [history.pool, history.node].map((series) => series && binned(series, ends, step));
  shown = { events: history.events, from: history.now_s - periodS, to: history.now_s };
  for (const [id, chart] of Object.entries(CHARTS)) {
    const lines = chart.lines.filter((line) => ofNode || !line.ofPool);
    const values = lines.map((line) => (line.ofPool ? ofPool : (ofNode ?? ofPool)).map((bin) => bin && line.read(bin)));
    plotOf(id, chart, lines).setData([ends.map((end) => Math.min(end - step / 2, history.now_s)), ...values]);
  }
}

// Joins the server's intervals. A bin's median is the mean of theirs, and its p90 the highest.
function binned(series, ends, step) {
  const bins = ends.map(() => null);
  const summed = ["first_tokens", "hit_tokens", ...CAUSES.map((cause) => `${cause}_tokens`)];
  series.ended_s.forEach((ended, row) => {
    const index = Math.ceil((ended - ends[0]) / step);
    if (index < 0 || index >= bins.length) return;
    const bin = (bins[index] ??= { waited_ms: 0, p90_ms: 0, ...Object.fromEntries(summed.map((name) => [name, 0])) });
    for (const name of summed) bin[name] += series[name][row];
    bin.waited_ms += series.first_token_p50_ms[row] * series.first_tokens[row];
    bin.p90_ms = Math.max(bin.p90_ms, series.first_token_p90_ms[row]);
  });
  return bins;
}

function plotOf(id, chart, lines) {
  const [holder, plot] = [document.getElementById(id), plots.get(id)];
  const width = holder.clientWidth;
  if (plot?.series.length === lines.length + 1 && plot.width === width) return plot;
  plot?.destroy();
  const axis = { stroke: color("quiet"), grid: { stroke: color("track"), width: 1 }, ticks: { show: false } };
  const options = {
    width,
    height: HEIGHT,
    cursor: { y: false, sync: { key: "history" }, drag: { x: false } },
    scales: {
      x: { range: () => [shown.from, shown.to] },
      y: { range: (_, __, most) => [0, chart.top ?? (most * 1.1 || 1)] },
    },
    axes: [
      { ...axis, size: 26, space: 70, values: (_, ticks, __, ___, every) => ticks.map((at) => clock(at, every < 60)) },
      { ...axis, size: 56, values: (_, ticks) => ticks.map((value) => chart.format(value)) },
    ],
    series: [
      { label: "at", value: (_, at) => (at == null ? "–" : clock(at)) },
      ...lines.map((line) => ({
        label: line.label,
        stroke: color(line.hue),
        width: 2,
        points: { show: false, filter: lonePoints, fill: color(line.hue) },
        value: (_, value) => (value == null ? "–" : chart.format(value)),
        ...(line.ofPool && DASHED),
      })),
    ],
    hooks: { drawAxes: [markEvents] },
  };
  plots.set(id, new uPlot(options, [], holder));
  return plots.get(id);
}

// A value between two gaps has no line to show it.
function lonePoints(plot, series) {
  const values = plot.data[series];
  return [...values.keys()].filter((at) => values[at] != null && values[at - 1] == null && values[at + 1] == null);
}

// A warning that has lasted for all of the period tells nothing of when, so it gets no shade.
function markEvents(plot) {
  const { ctx, bbox } = plot;
  const x = (at) => plot.valToPos(Math.max(at, shown.from), "x", true);
  ctx.save();
  for (const { kind, began_s: began, ended_s: ended, outage } of shown.events) {
    if ((ended ?? shown.to) < shown.from || (began < shown.from && ended === undefined && !outage)) continue;
    if (kind === "state") {
      [ctx.globalAlpha, ctx.strokeStyle, ctx.lineWidth] = [0.7, color("text")(), 1];
      ctx.setLineDash([2, 3]);
      ctx.beginPath();
      ctx.moveTo(x(began), bbox.top);
      ctx.lineTo(x(began), bbox.top + bbox.height);
      ctx.stroke();
    } else {
      [ctx.globalAlpha, ctx.fillStyle] = [0.16, color(outage ? "bad" : "mark")()];
      ctx.fillRect(x(began), bbox.top, Math.max(x(ended ?? shown.to) - x(began), 2), bbox.height);
    }
  }
  ctx.restore();
}

export const clock = (unixS, withSeconds = true) =>
  new Date(unixS * 1000).toLocaleTimeString("en-GB", { timeStyle: withSeconds ? "medium" : "short" });
