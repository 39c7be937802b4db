// The section of the models.

import { h } from "./dom.js";
import { ago, capital, clock, counted, millis, number } from "./format.js";
import {
  FIGURE_COLUMNS, badge, figureCells, latencyPlot, orNone, ratePlot, row, table, trafficPlot, tryButton, wideRow,
  yesOrNo,
} from "./parts.js";

const COLUMNS = [
  ["Model"],
  ["State", "", "state"],
  ...FIGURE_COLUMNS,
  ["Queue", "now", "number"],
  ["Merged", "", "flag"],
  ["Shared memory", "", "flag"],
  ["Try it", "", "action"],
];

export function totals({ total }) {
  const { history } = total;
  const tile = (title, note, value, plot) =>
    h("div.card", h("dt", title, " ", h("small", note)), h("dd", h("strong", value), plot));
  return h("dl.tiles",
    tile("Requests/s", "last 10 s", number(total.requests_per_second), trafficPlot(history)),
    tile("Errors", "5 min", number(total.errors), ratePlot(history?.errors_per_second, "Errors", "bad")),
    tile("Refusals", "5 min", number(total.refusals), ratePlot(history?.refusals_per_second, "Refusals", "warn")),
    tile("Mean latency", "1 min", millis(total.mean_ms), latencyPlot(history)),
  );
}

// `opened` holds the names of those whose versions and replicas are shown.
export function models(shown, opened, report) {
  return table("models", COLUMNS, shown.map((model) => modelRows(model, opened.has(model.name), report)));
}

const WELL = ["healthy", "unverified"];
export const stateOn = (replica) => (replica.ejected && WELL.includes(replica.state) ? "ejected" : replica.state);
const isWell = (replica) => WELL.includes(stateOn(replica));

function modelRows(model, open, { problems, time }) {
  const replicas = model.versions.flatMap((version) => version.replicas);
  const all = new Set(replicas.map((each) => each.replica));
  const sick = new Set(replicas.filter((each) => !isWell(each)).map((each) => each.replica));
  const versions = model.versions.map((each) => `v${each.version}`).join(", ");
  const where = (sick.size ? `${all.size - sick.size} of ` : "") + counted(all.size, "replica");
  const name = h("button.name", { type: "button", "data-open": model.name, "aria-expanded": `${open}` },
    h("span", model.name),
    h("small", all.size ? `${versions} · ${where}` : "on no replica"),
  );
  const queued = h(model.queued ? "span" : "span.muted", number(model.queued));
  const cells = [queued, model.merged === null ? orNone(null) : yesOrNo(model.merged), yesOrNo(model.shared_memory), tryButton(model.name)];
  const failures = all.size ? [] : problems.filter((problem) => problem.model === model.name);
  return h("tbody", { "data-key": model.name, "data-state": model.state },
    row(COLUMNS, [name, badge(model.state), ...figureCells(model), ...cells]),
    failures.length > 0 && wideRow(COLUMNS, "failures", failures.map(({ what, reason }) => h("p.error-text", `${capital(what)}: ${reason}`))),
    open && wideRow(COLUMNS, "details", details(model, time)),
  );
}

function details(model, now) {
  if (!model.versions.length) return h("p.details.muted", "It is not loaded. A request, or Try, loads it.");
  const notes = [
    model.why_not_merged && `Not merged: ${model.why_not_merged}.`,
    !model.shared_memory && "No request has used shared memory in the last 5 minutes. Only large tensors do.",
  ];
  return h("div.details",
    model.versions.map((version) => h("div.version",
      h("p", h("strong", `Version ${version.version}`), " ", h("span.muted", [
        `${number(version.requests_per_second)} requests/s`,
        counted(version.errors, "error"),
        counted(version.refusals, "refusal"),
        `p50 ${millis(version.p50_ms)}`,
        `p99 ${millis(version.p99_ms)}`,
      ].join(" · "))),
      h("ul", version.replicas.map((replica) => onReplica(replica, now))),
    )),
    notes.filter(Boolean).map((note) => h("p.muted", note)),
  );
}

function onReplica(replica, now) {
  const counts = replica.served == null ? "" : ` ${number(replica.served)} served, ${number(replica.failed)} failed.`;
  return h("li",
    h("code", replica.replica),
    badge(stateOn(replica)),
    h("div",
      `${capital(replica.reason)}. `,
      h("span.muted", `Since ${clock(replica.since)} (${ago(replica.since, now)}).${counts}`),
      replica.fix && h("div", h("strong", "What to do: "), replica.fix),
      replica.last_error && h("div.error-text", h("strong", "Last error: "), replica.last_error),
    ),
  );
}
