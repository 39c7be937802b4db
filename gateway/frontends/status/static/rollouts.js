// The rollouts, each with the figures that it is judged by.

import { h } from "./dom.js";
import { NONE, capital, counted, millis, number } from "./format.js";
import { badge, row, table, wideRow } from "./parts.js";

const COLUMNS = [
  ["Rollout"],
  ["State", "", "state"],
  ["Weight", "of to", "number"],
  ["From", "this stage"],
  ["To", "this stage"],
  ["Agreement", "of shadows", "number"],
];

export function rollouts(all) {
  return table("rollouts", COLUMNS, all.map((rollout) =>
    h("tbody", { "data-key": rollout.name },
      row(COLUMNS, [
        rollout.name,
        badge(rollout.state.replace("_", " ")),
        `${rollout.weight}%`,
        side(rollout.from),
        side(rollout.to),
        agreement(rollout),
      ]),
      notes(rollout),
    ),
  ));
}

// A tenant that is no admin gets no figures.
const side = ({ model, version, requests, errors, p50_ms, p95_ms }) => [
  h("span", model ?? "a model", version && h("span.muted", ` v${version}`)),
  requests != null && h("small", `${counted(requests, "request")} · `, h(errors ? "span.bad" : "span", counted(errors, "error"))),
  p50_ms != null && h("small", `p50 ${millis(p50_ms)} · p95 ${millis(p95_ms)}`),
];

const agreement = ({ compared, disagreed, dropped }) => [
  compared ? `${number(compared - disagreed)} of ${number(compared)}` : h("span.muted", NONE),
  dropped > 0 && h("small", `${number(dropped)} dropped`),
];

function notes({ reason, why_not_shadowed: barred, disagreeing_requests: ids }) {
  const lines = [
    reason && capital(reason),
    barred && `Not shadowed, as ${barred}. It is judged on errors and latency`,
    ids?.length > 0 && `Captured requests that disagreed: ${ids.join(", ")}`,
  ].filter(Boolean);
  return lines.length > 0 && wideRow(COLUMNS, "notes", lines.map((line) => h("p.error-text", line)));
}
