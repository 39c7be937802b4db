// The pieces that several sections share: states, tables, plots and the cells of figures.

import { h } from "./dom.js";
import { NONE, millis, number } from "./format.js";

// Each state has a sign and a word, as well as a colour.
const STATES = {
  healthy: ["✓", "good"],
  unverified: ["?", "plain"],
  loading: ["…", "plain"],
  unloaded: ["○", "plain"],
  degraded: ["!", "warn"],
  ejected: ["!", "warn"],
  absent: ["–", "warn"],
  hung: ["✕", "bad"],
  failed: ["✕", "bad"],
  shadowing: ["…", "plain"],
  stepping: ["…", "plain"],
  done: ["✓", "good"],
  "rolled back": ["✕", "bad"],
};

export function badge(state) {
  const [sign, tone] = STATES[state] ?? ["–", "plain"];
  return h(`span.badge.${tone}`, h("span", { "aria-hidden": "true" }, sign), state);
}

// A column is [title, note, class]. On a narrow screen each cell shows its own title.
export function table(name, columns, bodies) {
  const head = columns.map(([title, note, kind]) =>
    h("th", { scope: "col", class: kind }, title, note && h("small", note)),
  );
  return h(`table.${name}`, h("thead", h("tr", head)), bodies);
}

export function row(columns, cells) {
  return h("tr.figures", cells.map((cell, n) => {
    const [title, , kind] = columns[n];
    return n ? h("td", { class: kind, "data-title": title }, cell) : h("th", { scope: "row" }, cell);
  }));
}

export const wideRow = (columns, key, ...content) =>
  h("tr.wide", { "data-key": key }, h("td", { colspan: columns.length }, content));

export const tryButton = (name) =>
  h("button", { type: "button", "data-try": name, "aria-label": `Try ${name}` }, "Try");

export const FIGURE_COLUMNS = [
  ["Requests/s", "last 10 s", "number plotted"],
  ["Errors", "5 min", "number"],
  ["Refusals", "5 min", "number"],
  ["p50", "1 min", "number"],
  ["p99", "1 min", "number"],
  ["Mean latency", "5 min", "number trend"],
];

const count = (value, tone) => h(`span.${value ? tone : "muted"}`, number(value));
const latency = (ms) => h(ms == null ? "span.muted" : "span", millis(ms));

export const figureCells = (figures) => [
  h("div.with-plot", trafficPlot(figures.history), count(figures.requests_per_second, "value")),
  [count(figures.errors, "bad"), figures.invalid > 0 && h("small", `${number(figures.invalid)} invalid`)],
  count(figures.refusals, "warn"),
  latency(figures.p50_ms),
  latency(figures.p99_ms),
  latencyPlot(figures.history),
];

const WIDTH = 100;
const HEIGHT = 24;

function plot(label, ...marks) {
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
  const meaning = label ? { role: "img", "aria-label": label } : { "aria-hidden": "true" };
  const svg = h("svg", { ...frame, ...meaning }, h("path.axis", { d: `M0 ${HEIGHT}H${WIDTH}` }), marks);
  return h("span.plot", { title: label }, svg);
}

const xOf = (n, values) => ((WIDTH * n) / (values.length - 1)).toFixed(1);
const yOf = (value, top) => (HEIGHT - ((HEIGHT - 2) * value) / top).toFixed(1);

// A null leaves a gap, and a lone value is a dot.
function line(values, top) {
  const steps = values.map((value, n) => {
    const point = `${xOf(n, values)} ${yOf(value, top)}`;
    return value == null ? "" : values[n - 1] == null ? `M${point}h0` : `L${point}`;
  });
  return steps.join("");
}

function bars(values, top, kind) {
  const least = top / 8; // so that one error among thousands still shows
  const each = values.map((value, n) =>
    value ? `M${xOf(n, values)} ${HEIGHT}V${yOf(Math.max(value, least), top)}` : "",
  );
  return h(`path.bars.${kind}`, { d: each.join("") });
}

export function ratePlot(values, what, kind) {
  const top = Math.max(0, ...(values ?? []));
  if (!top) return plot(null);
  return plot(`${what} in the last 5 minutes: up to ${number(top)} a second`, bars(values, top, kind));
}

// Requests are a line. Errors and refusals are bars under it.
export function trafficPlot(history) {
  const top = Math.max(0, ...(history?.requests_per_second ?? []));
  if (!top) return plot(null);
  const { requests_per_second: all, errors_per_second: errors, refusals_per_second: refusals } = history;
  const peaks = [[all, "requests"], [errors, "errors"], [refusals, "refusals"]]
    .filter(([values]) => values.some(Boolean))
    .map(([values, what]) => `${number(Math.max(...values))} ${what}`);
  return plot(
    `The last 5 minutes: up to ${peaks.join(", ")} a second`,
    h("path.area", { d: `${line(all, top)}V${HEIGHT}H0Z` }),
    bars(refusals.map((value, n) => value && value + errors[n]), top, "warn"),
    bars(errors, top, "bad"),
    h("path.line", { d: line(all, top) }),
  );
}

export function latencyPlot(history) {
  const values = history?.mean_ms ?? [];
  const top = Math.max(0, ...values);
  if (!top) return plot(null);
  const label = `Mean latency in the last 5 minutes: up to ${millis(top)}`;
  return plot(label, h("path.line.latency", { d: line(values, top) }));
}

// The bar is the real share, and the tick is the one that is set.
export function shareBar(real, set) {
  const frame = { viewBox: "0 0 100 10", preserveAspectRatio: "none", "aria-hidden": "true" };
  return h("svg.share", frame,
    h("rect.track", { y: 2, width: 100, height: 6 }),
    h("rect.fill", { y: 2, width: 100 * (real ?? 0), height: 6 }),
    set != null && h("path.tick", { d: `M${100 * set} 0V10` }),
  );
}

export const yesOrNo = (value) => (value ? "yes" : h("span.muted", "no"));
export const orNone = (value) => value ?? h("span.muted", NONE);
