// The files that take the place of inputs in a request that is tried.

import { byId, h } from "./dom.js";
import { zerosFile } from "./request.js";

export function offerFiles(model) {
  for (const link of byId("files").querySelectorAll("a")) URL.revokeObjectURL(link.href);
  byId("files").replaceChildren(...model.inputs.map((input) => filePicker(input, model.zeros)));
}

// By the name of the input.
export function chosenFiles() {
  const chosen = [...byId("files").querySelectorAll("input")].filter((picker) => picker.files.length);
  return new Map(chosen.map((picker) => [picker.dataset.input, picker.files[0]]));
}

// An input that is too large to edit begins with a file of zeros.
function filePicker({ name, takes_file: takesAnyFile }, allZeros) {
  const picker = h("input", { type: "file", "data-input": name, accept: !takesAnyFile && ".npy" });
  const remove = h("button.quiet", { type: "button", "aria-label": `Remove the file of ${name}` }, "Remove");
  const inUse = h("p", "The file is sent in place of any ", h("code", name), " in the text. ", remove);
  const zeros = allZeros.find((each) => each.name === name);
  const aboutZeros = zeros && beginWith(picker, zerosFile(zeros));
  inUse.hidden = !zeros;
  picker.addEventListener("input", () => {
    inUse.hidden = !picker.files.length;
    if (aboutZeros) aboutZeros.hidden = true;
  });
  remove.addEventListener("click", () => {
    picker.value = "";
    picker.dispatchEvent(new Event("input", { bubbles: true }));
    picker.focus();
  });
  const title = h("span", takesAnyFile ? "A file for " : "A .npy file for ", h("code", name));
  return h("div", h("label.file", title, picker), aboutZeros, inUse);
}

// Returns the note that says so.
function beginWith(picker, file) {
  const chosen = new DataTransfer();
  chosen.items.add(file);
  picker.files = chosen.files;
  const link = h("a", { href: URL.createObjectURL(file), download: file.name }, "Save it for curl");
  return h("p.muted", `This input is too large to edit, so ${file.name} holds zeros. `, link, ".");
}
