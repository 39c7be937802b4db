// Asks for /status every two seconds while the page is visible, and shows it.

import { ask, errorOf, isRefusal, key, signOut } from "./api.js";
import { byId, h, update } from "./dom.js";
import { drafts } from "./drafts.js";
import { isFiltering, matching, scrollToBest } from "./filter.js";
import { clock, counted } from "./format.js";
import { models, totals } from "./models.js";
import { forgetPlace, openModels, placeBelongsTo, scrollToPlace, wholeLists } from "./place.js";
import { rollouts } from "./rollouts.js";
import { aliases, events, problems, tenants } from "./sections.js";
import { closeTry, followHistory, openTry } from "./try.js";

const EVERY_MS = 2000;
const TIMEOUT_MS = 4000;
const MARKS = { ok: "✓", degraded: "!", down: "✕", unreachable: "✕", locked: "?", starting: "…" };

let report = null;
let receivedAt = 0;
let timer = null;
let turn = 0;

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const mine = ++turn;
  const show = await fetchReport();
  if (mine !== turn) return; // the key has changed since
  timer = setTimeout(refresh, EVERY_MS);
  show();
}

// Returns the function that shows the outcome.
async function fetchReport() {
  try {
    const reply = await ask("status", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!reply.ok) {
      const why = await errorOf(reply);
      if (isRefusal(reply)) return () => askForKey(why);
      return () => showUnreachable(`The answer had the status ${reply.status}. ${why}`.trim());
    }
    const found = await reply.json();
    if (!found.gateway_version) throw new SyntaxError();
    return () => showReport(found);
  } catch (error) {
    const why = {
      TimeoutError: `It did not answer within ${TIMEOUT_MS / 1000} seconds.`,
      SyntaxError: "Something else answers at /status.",
    };
    return () => showUnreachable(why[error.name] ?? "The connection failed.");
  }
}

function say(state, sentence, facts) {
  byId("summary").dataset.state = state;
  update(byId("summary-mark"), MARKS[state]);
  update(byId("sentence"), sentence);
  update(byId("facts"), facts);
  document.title = `${MARKS[state]} ${sentence.split(/[:.]/)[0]} · triton-gateway`;
  byId("key-form").hidden = state !== "locked";
  byId("try-unreachable").hidden = state !== "unreachable"; // that view covers the sentence
  byId("forget-key").hidden = !key.get();
}

function markStale(stale) {
  document.body.classList.toggle("stale", stale);
  byId("stale").hidden = !stale;
  byId("stale").textContent = stale ? `Not current: no answer since ${clock(receivedAt)}.` : "";
}

function showUnreachable(why) {
  say("unreachable", "The gateway cannot be reached.", `${why} This page keeps trying.`);
  update(byId("problems"));
  markStale(Boolean(report));
}

function askForKey(why = "") {
  const wasAsking = !byId("key-form").hidden;
  if (key.get()) byId("key-error").textContent = why;
  key.forget();
  report = null;
  closeTry();
  say("locked", "This gateway needs a key or a token.", "The page keeps it for this tab only.");
  markStale(false);
  draw();
  if (!wasAsking) byId("key").focus();
}

function showReport(found) {
  const isFirst = !receivedAt;
  [report, receivedAt] = [found, Date.now()];
  drafts.belongTo(report.tenant);
  placeBelongsTo(report.tenant);
  const up = report.replicas.filter((replica) => replica.up).length;
  const facts = [
    `${up} of ${counted(report.replicas.length, "replica")} up`,
    counted(report.workers, "worker"),
    !report.ready && "its readiness check fails",
    report.tenant && `tenant ${report.tenant}${report.own_traffic_only ? ", own requests only" : ""}`,
    !report.complete && "some requests are not counted",
    `updated ${clock(receivedAt)}`,
  ];
  say(report.state, report.summary, facts.filter(Boolean).join(" · "));
  markStale(false);
  draw();
  if (isFirst) {
    scrollToPlace();
    followHistory();
  }
}

function draw() {
  const note = (text) => h("p.pad.muted", text);
  const shown = matching(report?.models ?? []);
  const shownAliases = matching(report?.aliases ?? []);
  const nothing = report?.models.length ? "No model matches the filter." : "There are no models.";
  const sections = {
    models: report && (shown.length ? models(shown, openModels, report) : note(nothing)),
    rollouts: report?.rollouts.length > 0 && rollouts(report.rollouts),
    aliases: report?.aliases.length > 0 && (shownAliases.length ? aliases(shownAliases) : note("No alias matches the filter.")),
    tenants: report?.tenants.length > 0 && tenants(report.tenants),
    events: report && events(report, wholeLists),
  };
  for (const [name, content] of Object.entries(sections)) {
    byId(name).hidden = byId(`to-${name}`).hidden = !content;
    update(byId(`${name}-body`), content);
  }
  byId("report").hidden = !report;
  const all = report?.models.length ?? 0;
  update(byId("models-count"), shown.length < all ? `${shown.length} of ${all}` : `${all}`);
  update(byId("totals"), report && !isFiltering() && totals(report));
  if (byId("stale").hidden) update(byId("problems"), report && problems(report, wholeLists));
}

const toggle = (set, name) => set.delete(name) || set.add(name);

document.querySelector("main").addEventListener("click", ({ target }) => {
  const { open, whole, try: name } = target.closest("button")?.dataset ?? {};
  if (name != null) openTry(name);
  if (open != null) toggle(openModels, open);
  if (whole != null) toggle(wholeLists, whole);
  if ((open ?? whole) != null) draw();
});

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(byId("key").value);
  byId("key").value = byId("key-error").textContent = "";
  refresh();
});

byId("forget-key").addEventListener("click", () => {
  if (!signOut()) return;
  forgetPlace();
  askForKey();
  refresh();
});

byId("filter").addEventListener("input", () => {
  draw();
  if (isFiltering()) scrollToBest(report);
});

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.closest("input, textarea, dialog")) {
    event.preventDefault();
    byId("filter").focus();
  }
});

addEventListener("popstate", () => report && followHistory());

document.addEventListener("visibilitychange", () => {
  if (report && Date.now() - receivedAt > EVERY_MS + TIMEOUT_MS) markStale(true);
  refresh();
});

refresh();
