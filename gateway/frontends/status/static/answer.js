// Shows the answer to a request that was tried.

import { byId, h, update } from "./dom.js";
import { capital, counted, millis, number } from "./format.js";
import { indent } from "./request.js";

const MAX_SHOWN = 200000; // characters of an answer, or of a whole stream
const MAX_LINES = 500;
const DRAW_EVERY_MS = 100;

export function showTiming(good, outcome, ...parts) {
  const sign = h(`span.badge.${good ? "good" : "bad"}`, h("span", { "aria-hidden": "true" }, good ? "✓" : "✕"), outcome);
  update(byId("timing"), sign, " ", parts.filter(Boolean).join(" · "));
}

// Empty unless the text is one of the gateway's errors.
function inWords(text) {
  try {
    const { error, code, request_id: id } = JSON.parse(text);
    return [capital(error), [code, id && `request ${id}`].filter(Boolean).join(" · ")].join("\n\n").trim();
  } catch {
    return "";
  }
}

export async function showAnswer(reply, elapsed) {
  const text = await reply.text();
  const stages = [...(reply.headers.get("server-timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  showTiming(reply.ok, `${reply.status}`, `${elapsed()} in all`, ...stages.map(([, stage, ms]) => `${stage} ${millis(+ms)}`.replaceAll(" ", "\u00a0")));
  const whole = (!reply.ok && inWords(text)) || text;
  const shown = whole.slice(0, MAX_SHOWN);
  byId("answer").append(whole.startsWith("{") ? indent(shown) : shown, whatIsCut(whole));
}

const whatIsCut = ({ length }) => (length > MAX_SHOWN ? `\n… and ${number(length - MAX_SHOWN)} more characters` : "");

// Draws on a timer: a layout for each response of a fast stream would freeze the tab.
export async function showStream(reply, elapsed, signal) {
  const lines = []; // the latest
  let [count, first, size, dropped, end, timer] = [0, "", 0, 0, "", null];
  function draw() {
    clearTimeout(timer);
    timer = null;
    if (signal.aborted) return;
    const answer = byId("answer");
    const following = answer.scrollTop + answer.clientHeight >= answer.scrollHeight - 20;
    update(answer,
      dropped > 0 && h("p.muted", `… ${counted(dropped, "earlier response")}`),
      lines.map(({ at, text }, n) => h("div", { "data-key": dropped + n }, h("span.muted", `${at}  `), text)),
    );
    if (following) answer.scrollTop = answer.scrollHeight;
  }

  update(byId("timing"), "Receiving…");
  for await (const { name, data } of serverSentEvents(reply, signal)) {
    if (name) end = name;
    else [count, first] = [count + 1, first || elapsed()];
    if (name === "done") continue;
    // The id, the model and the version are the same in each response, so only the first shows them.
    const short = count > 1 && !name ? data.replace(/^\{"id":.*?,"outputs":/, '{…,"outputs":') : data;
    const whole = (name === "error" && inWords(data)) || short;
    const text = whole.slice(0, MAX_SHOWN) + whatIsCut(whole);
    lines.push({ at: elapsed(), text });
    size += text.length;
    for (; lines.length > (size > MAX_SHOWN ? 1 : MAX_LINES); dropped++) size -= lines.shift().text.length;
    timer ??= setTimeout(draw, DRAW_EVERY_MS);
  }
  const took = elapsed();
  draw();
  const outcome = { done: `${reply.status}`, error: "error" }[end] ?? "cut off";
  showTiming(end === "done", outcome, counted(count, "response"), first && `the first after ${first}`, `${took} in all`);
}

// The gateway gives each event one line of data, after its name if it has one.
// If the connection breaks, the events simply end.
async function* serverSentEvents(reply, signal) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, name] = ["", ""];
  const next = () => reader.read().catch(() => signal.throwIfAborted() ?? { done: true });
  for (let read = await next(); !read.done; read = await next()) {
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("event: ")) name = line.slice("event: ".length);
      else if (line.startsWith("data: ")) yield { name, data: line.slice("data: ".length) };
      else if (!line) name = "";
    }
  }
}
