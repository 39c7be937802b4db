// The view in which to try a model. The page's refresh never touches it.

import { ask, key, urlOf } from "./api.js";
import { byId, h, update } from "./dom.js";
import { drafts } from "./drafts.js";
import { counted, millis, number } from "./format.js";
import { Unsendable, buildRequest, curlCommand, indent, zerosFile } from "./request.js";

const MAX_SHOWN = 200000; // characters of an answer, or of a whole stream
const MAX_LINES = 500;
const DRAW_EVERY_MS = 100;

let model = null;
let running = new AbortController();

function restart() {
  running.abort();
  running = new AbortController();
  return running.signal;
}

// The view is an entry in the history, so Back closes it and a reload keeps it.
export function openTry(name) {
  history.pushState({ trying: name }, "");
  followHistory();
}

export function followHistory() {
  if (history.state?.trying == null) byId("try").close();
  else load(history.state.trying);
}

function leave() {
  if (history.state?.trying == null) return;
  history.replaceState(null, ""); // or a double click would go back twice
  history.back();
}

async function load(name) {
  const signal = restart();
  update(byId("try-title"), h("span.muted", "Try "), name);
  update(byId("try-problem"), h("span.muted", "Asking for the model…"));
  byId("try-content").hidden = true;
  byId("try").showModal();
  try {
    const reply = await ask(`status/example?model=${encodeURIComponent(name)}`, { signal });
    const found = await reply.json();
    if (reply.ok) show(found);
    else update(byId("try-problem"), found.error);
  } catch {
    if (!signal.aborted) update(byId("try-problem"), "The model could not be read. Close this view, and try again.");
  }
}

// Also takes what this key has seen out of the page.
export function closeTry() {
  byId("try").close();
  byId("request").value = "";
  byId("show-key").checked = false;
  byId("openapi").removeAttribute("href");
  for (const id of ["try-title", "signature", "files", "answer", "curl"]) byId(id).replaceChildren();
}

function show(found) {
  update(byId("try-problem"));
  model = found;
  const traits = [model.max_batch_size > 0 && `Batches of up to ${model.max_batch_size}.`, model.decoupled && "It streams its responses."];
  update(byId("signature"),
    h("div.halves", tensors("Inputs", model.inputs), tensors("Outputs", model.outputs)),
    h("p.muted", traits.filter(Boolean).join(" ")),
  );
  byId("openapi").href = urlOf(documentPath());
  let note = model.verified ? "The model has answered the example in its health probe." : "The model may need real input in place of the example.";
  if (!model.example) note = "An example would be too large to edit. Choose a .npy file for each input.";
  update(byId("request-note"), note);
  for (const id of ["answer", "timing"]) byId(id).replaceChildren();
  byId("show-key-label").hidden = !key.get();
  byId("try-content").hidden = false;
  byId("stop").disabled = true;
  offerFiles();
  fillIn();
  byId("send").focus();
}

const documentPath = () => `models/${encodeURIComponent(model.name)}/openapi.json`;

// A link cannot carry a key, so with one the document is fetched and saved.
async function saveDocument(event) {
  if (!key.get()) return;
  event.preventDefault();
  try {
    const reply = await ask(documentPath());
    if (!reply.ok) return update(byId("try-problem"), (await reply.json()).error);
    const href = URL.createObjectURL(await reply.blob());
    h("a", { href, download: "openapi.json" }).click();
    URL.revokeObjectURL(href);
  } catch {
    update(byId("try-problem"), "The document could not be read. Try again.");
  }
}

function tensors(title, specs) {
  const rows = specs.map(({ name, datatype, shape, optional }) =>
    h("li", h("code", name), h("span.muted", `${datatype} [${shape.join(", ")}]${optional ? ", optional" : ""}`)),
  );
  return h("div", h("h3", title), h("ul.tensors", rows.length ? rows : h("li.muted", "None")));
}

const edited = () => ["edited", model.name];
const setAside = () => ["set aside", model.name];

function fillIn() {
  const example = model.example ?? JSON.stringify({ model: model.name, inputs: {} });
  byId("request").value = drafts.get(edited()) ?? indent(example);
  byId("undo-reset").hidden = drafts.get(setAside()) == null;
  showCurl();
}

// The edited text is set aside, so that Undo can bring it back. A text of null is the example.
function replaceDraft(text) {
  const old = drafts.get(edited());
  if (old === text) return;
  drafts.set(setAside(), old);
  drafts.set(edited(), text);
  fillIn();
}

function offerFiles() {
  for (const link of byId("files").querySelectorAll("a")) URL.revokeObjectURL(link.href);
  byId("files").replaceChildren(...model.inputs.flatMap(filePicker));
}

// An input that is too large to edit begins with a file of zeros.
function filePicker({ name, takes_file: takesFile }) {
  const zeros = model.zeros.find((each) => each.name === name);
  if (!takesFile && !zeros && model.example) return [];
  const picker = h("input", { type: "file", "data-input": name });
  const label = h("label.file", h("span", "A file for ", h("code", name)), picker);
  if (!zeros) return [label];
  const [file, chosen] = [zerosFile(zeros), new DataTransfer()];
  chosen.items.add(file);
  picker.files = chosen.files;
  const link = h("a", { href: URL.createObjectURL(file), download: file.name }, "Save it for curl");
  return [label, h("p.muted", `This input is too large to edit, so ${file.name} holds zeros. `, link, ".")];
}

function currentRequest() {
  const chosen = [...byId("files").querySelectorAll("input")].filter((picker) => picker.files.length);
  const files = new Map(chosen.map((picker) => [picker.dataset.input, picker.files[0]]));
  return buildRequest(byId("request").value, files, model);
}

function showCurl() {
  const shownKey = key.get() ? (byId("show-key").checked ? key.get() : "") : null;
  try {
    byId("curl").textContent = curlCommand(currentRequest(), model.decoupled, shownKey);
  } catch (error) {
    byId("curl").textContent = `# ${error.message.replace(/\s/g, " ")}`;
  }
  byId("copy").textContent = "Copy";
}

function showTiming(good, outcome, ...parts) {
  const sign = h(`span.badge.${good ? "good" : "bad"}`, h("span", { "aria-hidden": "true" }, good ? "✓" : "✕"), outcome);
  update(byId("timing"), sign, " ", parts.filter(Boolean).join(" · "));
}

async function send() {
  const signal = restart();
  byId("answer").replaceChildren();
  update(byId("timing"), "Waiting…");
  byId("stop").disabled = false;
  byId("timing").scrollIntoView({ block: "nearest" });
  let began = performance.now();
  const elapsed = () => millis(performance.now() - began);
  try {
    const body = await currentRequest().body();
    const headers = model.decoupled ? { Accept: "text/event-stream" } : {};
    began = performance.now();
    const reply = await ask("infer", { method: "POST", headers, body, signal });
    const streams = reply.headers.get("content-type")?.startsWith("text/event-stream");
    await (streams ? showStream : showAnswer)(reply, elapsed, signal);
  } catch (error) {
    if (signal !== running.signal) return;
    if (signal.aborted) showTiming(false, "stopped", `after ${elapsed()}`);
    else if (error instanceof Unsendable) showTiming(false, "not sent", error.message);
    else showTiming(false, "no answer", `the connection to the gateway failed after ${elapsed()}`);
  }
  if (document.activeElement === byId("stop")) byId("send").focus();
  byId("stop").disabled = true;
}

async function showAnswer(reply, elapsed) {
  const text = await reply.text();
  const stages = [...(reply.headers.get("server-timing") ?? "").matchAll(/(\w+);dur=([\d.]+)/g)];
  showTiming(reply.ok, `${reply.status}`, `${elapsed()} in all`, ...stages.map(([, stage, ms]) => `${stage} ${millis(+ms)}`.replaceAll(" ", "\u00a0")));
  const shown = text.slice(0, MAX_SHOWN);
  byId("answer").append(text.startsWith("{") ? indent(shown) : shown, whatIsCut(text));
}

const whatIsCut = ({ length }) => (length > MAX_SHOWN ? `\n… and ${number(length - MAX_SHOWN)} more characters` : "");

// Draws on a timer: a layout for each response of a fast stream would freeze the tab.
async function showStream(reply, elapsed, signal) {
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
  for await (const { name, data } of serverSentEvents(reply)) {
    if (name) end = name;
    else [count, first] = [count + 1, first || elapsed()];
    if (name === "done") continue;
    // The id, the model and the version are the same in each response, so only the first shows them.
    const whole = count > 1 && !name ? data.replace(/^\{"id":.*?,"outputs":/, '{…,"outputs":') : data;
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
async function* serverSentEvents(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, name] = ["", ""];
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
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

// The clipboard's own API is missing on plain HTTP, which is how most gateways are reached.
function copy() {
  getSelection().selectAllChildren(byId("curl"));
  byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
}

byId("try-form").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("request").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) send();
});
byId("request").addEventListener("input", () => drafts.set(edited(), byId("request").value));
byId("try").addEventListener("input", showCurl);
byId("reset-request").addEventListener("click", () => {
  offerFiles();
  replaceDraft(null);
  showCurl();
});
byId("undo-reset").addEventListener("click", () => {
  replaceDraft(drafts.get(setAside()));
  byId("request").focus();
});
byId("stop").addEventListener("click", () => running.abort());
byId("openapi").addEventListener("click", saveDocument);
byId("copy").addEventListener("click", copy);
byId("try-close").addEventListener("click", leave);
byId("try").addEventListener("cancel", (event) => {
  event.preventDefault();
  leave();
});
byId("try").addEventListener("close", () => {
  if (byId("try").open) return;
  running.abort();
  leave();
});
