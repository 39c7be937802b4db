// Keeps what is typed into Swagger UI, as Try's requests are kept.

import { drafts } from "./drafts.js";

const FIELDS = ".opblock-section :is(textarea, input[type=text])";

// An operation has one draft, with the text of each field by its name.
const operationOf = (element) => ["docs", element.closest(".opblock").id];
const typedIn = (operation) => JSON.parse(drafts.get(operation) ?? "{}");

function nameOf(field) {
  const row = field.closest("tr[data-param-name], tr[data-property-name]");
  const place = row ? [...row.querySelectorAll(FIELDS)].indexOf(field) : field.closest(".opblock").querySelector(".body-param-content-type select")?.value;
  return JSON.stringify([{ ...row?.dataset }, place]);
}

function keep({ target, isTrusted }) {
  if (!isTrusted || !target.matches(FIELDS)) return;
  const operation = operationOf(target);
  drafts.set(operation, JSON.stringify({ ...typedIn(operation), [nameOf(target)]: target.value }));
}

// Each element is dealt with once, so that Cancel still closes an editor.
const seen = new WeakSet();
const isNew = (element) => !seen.has(element) && seen.add(element);

function restore(root) {
  for (const button of [...root.querySelectorAll(".try-out__btn")].filter(isNew)) {
    if (!button.matches(".cancel, .reset") && drafts.get(operationOf(button))) button.click();
  }
  for (const field of [...root.querySelectorAll(`${FIELDS}:enabled`)].filter(isNew)) {
    const text = typedIn(operationOf(field))[nameOf(field)];
    if (text == null) continue;
    // React ignores a value that is set through the element's own property.
    Reflect.set(Object.getPrototypeOf(field), "value", text, field);
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }
}

// Swagger UI's Reset has no Undo.
function askBeforeReset(event) {
  const operation = event.target.matches(".try-out__btn.reset") && operationOf(event.target);
  if (!operation || !drafts.get(operation)) return;
  if (confirm("Discard what you have typed?")) drafts.set(operation, null);
  else event.stopPropagation();
}

export function keepDrafts(root) {
  root.addEventListener("input", keep);
  root.addEventListener("click", askBeforeReset, { capture: true });
  // The timer lets a new editor first fill itself with its example.
  new MutationObserver(() => setTimeout(restore, 0, root)).observe(root, { subtree: true, childList: true, attributeFilter: ["disabled"] });
}
