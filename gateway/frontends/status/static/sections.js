// The problems, the aliases, the tenants and the events.

import { h } from "./dom.js";
import { ago, capital, clock, counted, millis, number, percent } from "./format.js";
import { FIGURE_COLUMNS, badge, figureCells, orNone, row, shareBar, table, tryButton, wideRow } from "./parts.js";

// Shows the first `few` of a long list. `opened` holds the names of the lists that are shown whole.
function shortList(name, items, few, opened, render) {
  const whole = opened.has(name);
  const button = { type: "button", "data-whole": name, "aria-expanded": `${whole}` };
  return [
    h(`ol.${name}`, items.slice(0, whole ? undefined : few).map(render)),
    items.length > few && h("button.quiet.more", button, whole ? "Show fewer" : `Show all ${items.length} ${name}`),
  ];
}

export function problems(report, opened) {
  if (!report.problems.length) return [];
  const said = report.problems.length === 1 && report.state !== "ok"; // by the sentence above
  return shortList("problems", report.problems, 3, opened, ({ what, since, reason, fix }) =>
    h("li", { "data-key": what },
      !said && h("strong", capital(what)),
      h("dl",
        since && [h("dt", "Since"), h("dd", `${clock(since)} (${ago(since, report.time)})`)],
        reason && [h("dt", "Why"), h("dd.error-text", capital(reason))],
        [h("dt", "What to do"), h("dd", capital(fix))],
      ),
    ),
  );
}

const ALIAS_COLUMNS = [["Alias"], ["State", "", "state"], ...FIGURE_COLUMNS, ["Try it", "", "action"]];

export function aliases(shown) {
  return table("aliases", ALIAS_COLUMNS, shown.map((alias) =>
    h("tbody", { "data-key": alias.name, "data-state": alias.state },
      row(ALIAS_COLUMNS, [alias.name, badge(alias.state), ...figureCells(alias), tryButton(alias.name)]),
      wideRow(ALIAS_COLUMNS, "targets", h("ul.targets", alias.targets.map(target))),
    ),
  ));
}

function target({ model, version, state, real_share: real, configured_share: set, errors, p50_ms, p99_ms }, place) {
  return h("li",
    h("span", model ?? `target ${place + 1}`, version && h("span.muted", ` v${version}`), " ",
      state !== "healthy" && badge(state)),
    shareBar(real, set),
    h("span", real == null ? "no requests" : h("strong", percent(real)),
      h("span.muted", ` in the last minute · set to ${percent(set)}`),
      real > 0 && h("small",
        h(errors ? "span.bad" : "span", counted(errors, "error")), ` · p50 ${millis(p50_ms)} · p99 ${millis(p99_ms)}`)),
  );
}

const TENANT_COLUMNS = [
  ["Tenant"],
  ["Share", "as set", "number"],
  ["Model time", "1 min", "number plotted"],
  ["Limit", "requests/s", "number"],
  ...FIGURE_COLUMNS,
];

export function tenants(all) {
  const shares = all.reduce((sum, each) => sum + each.share, 0);
  return table("tenants", TENANT_COLUMNS, all.map((tenant) => {
    const set = all.length > 1 ? tenant.share / shares : null; // a tenant does not see the others'
    const seconds = `${number(tenant.model_seconds)} s`;
    const use = tenant.real_share == null
      ? seconds
      : h("div.with-plot", shareBar(tenant.real_share, set), h("span", percent(tenant.real_share), h("small", seconds)));
    const share = [`${tenant.share}`, set != null && h("small", percent(set))];
    return h("tbody", { "data-key": tenant.name },
      row(TENANT_COLUMNS, [tenant.name, share, use, orNone(tenant.rate_limit), ...figureCells(tenant)]),
    );
  }));
}

export function events(report, opened) {
  if (!report.events.length) return h("p.pad.muted", "Nothing has happened yet.");
  return shortList("events", report.events, 10, opened, (event) =>
    h("li", { "data-key": `${event.at} ${event.message} ${event.replica}` },
      h("time", { datetime: event.at }, clock(event.at)),
      h(`span.badge.${event.warning ? "warn" : "plain"}`,
        event.warning && h("span", { role: "img", "aria-label": "warning" }, "!"), event.kind),
      h("div",
        capital(event.message),
        event.replica && h("span.muted", ` · ${event.replica}`),
        event.models.length > 1 && h("small.one-line", event.models.join(", ")),
        event.detail && h("small.error-text", capital(event.detail)),
      ),
    ),
  );
}
