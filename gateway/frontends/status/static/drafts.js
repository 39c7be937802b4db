// Edited requests. They are kept for the tab, so that they outlive a reload and a token that expires.

const PREFIX = "triton-gateway-draft ";

const unsaved = new Map(); // those that the browser has no room for
let tenant = null;

const nameOf = (id) => PREFIX + JSON.stringify([tenant, id]);
const saved = () => Object.keys(sessionStorage).filter((name) => name.startsWith(PREFIX));

export const drafts = {
  belongTo: (name) => (tenant = name),
  exist: () => unsaved.size + saved().length > 0,
  get: (id) => unsaved.get(nameOf(id)) ?? sessionStorage.getItem(nameOf(id)),
  // A text of null removes it.
  set(id, text) {
    const name = nameOf(id);
    unsaved.delete(name);
    sessionStorage.removeItem(name);
    try {
      if (text != null) sessionStorage.setItem(name, text);
    } catch {
      unsaved.set(name, text);
    }
  },
  clear() {
    unsaved.clear();
    for (const name of saved()) sessionStorage.removeItem(name);
  },
};

addEventListener("beforeunload", (event) => {
  if (unsaved.size) event.preventDefault();
});
