// The view in which to try a model. The page's refresh never touches it.

import { showAnswer, showStream, showTiming } from "./answer.js";
import { ask, key, urlOf } from "./api.js";
import { byId, h, update } from "./dom.js";
import { drafts } from "./drafts.js";
import { millis } from "./format.js";
import { chosenFiles, offerFiles } from "./pickers.js";
import { Unsendable, buildRequest, checkReadable, curlCommand, indent } from "./request.js";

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
  offerFiles(model);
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

const currentRequest = () => buildRequest(byId("request").value, chosenFiles(), model);

function showCurl() {
  const shownKey = key.get() ? (byId("show-key").checked ? key.get() : "") : null;
  try {
    byId("curl").textContent = curlCommand(currentRequest(), model.decoupled, shownKey);
  } catch (error) {
    byId("curl").textContent = `# ${error.message.replace(/\s/g, " ")}`;
  }
  byId("copy").textContent = "Copy";
  byId("set-key").hidden = shownKey !== "";
}

async function send() {
  const signal = restart();
  byId("answer").replaceChildren();
  update(byId("timing"), "Waiting…");
  byId("stop").disabled = false;
  byId("timing").scrollIntoView({ block: "nearest" });
  let began = performance.now();
  const elapsed = () => millis(performance.now() - began);
  let reply = null;
  try {
    await checkReadable(chosenFiles());
    const body = await currentRequest().body();
    const headers = model.decoupled ? { Accept: "text/event-stream" } : {};
    began = performance.now();
    reply = await ask("infer", { method: "POST", headers, body, signal });
    const streams = reply.headers.get("content-type")?.startsWith("text/event-stream");
    await (streams ? showStream : showAnswer)(reply, elapsed, signal);
  } catch (error) {
    if (signal !== running.signal) return;
    if (signal.aborted) showTiming(false, "stopped", `after ${elapsed()}`);
    else if (error instanceof Unsendable) showTiming(false, "not sent", error.message);
    else showTiming(false, reply ? "cut off" : "no answer", `the connection to the gateway failed after ${elapsed()}`);
  }
  if (document.activeElement === byId("stop")) byId("send").focus();
  byId("stop").disabled = true;
}

// The clipboard's own API is missing on plain HTTP, which is how most gateways are reached.
function copy() {
  getSelection().selectAllChildren(byId("curl"));
  byId("copy").textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
}

// Left to itself, the browser would turn no-break spaces into plain ones.
function copyExactly(event) {
  const selected = getSelection().rangeCount ? getSelection().getRangeAt(0) : null;
  const block = ["curl", "answer"].map(byId).find((each) => each.contains(selected?.commonAncestorContainer ?? null));
  if (!block || block.children.length) return; // a stream's lines are elements
  event.clipboardData.setData("text/plain", selected.toString());
  event.preventDefault();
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
  offerFiles(model);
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
document.addEventListener("copy", copyExactly);
byId("try-close").addEventListener("click", leave);
byId("try").addEventListener("cancel", (event) => {
  if (event.target !== byId("try")) return; // a file picker's own
  event.preventDefault();
  leave();
});
byId("try").addEventListener("close", () => {
  if (byId("try").open) return;
  running.abort();
  leave();
});
