// Calls to the gateway, and the key that they carry.

import { drafts } from "./drafts.js";

const NAME = "triton-gateway-key";

// sessionStorage belongs to one tab, and ends with it.
export const key = {
  get: () => sessionStorage.getItem(NAME) ?? "",
  set: (text) => sessionStorage.setItem(NAME, text.trim().replace(/^bearer\s+/i, "")),
  forget: () => sessionStorage.removeItem(NAME),
};

export const PLACE = "triton-gateway-place";

// Forgets the key, and what was typed and opened with it. False if the user would rather keep them.
export function signOut() {
  if (drafts.exist() && !confirm("Forget the key, and the requests that you have edited?")) return false;
  drafts.clear();
  key.forget();
  sessionStorage.removeItem(PLACE);
  return true;
}

// Back can bring a page out of the browser's memory, with all that an earlier key has shown it.
let keyOnLeaving = "";
addEventListener("pagehide", () => (keyOnLeaving = key.get()));
addEventListener("pageshow", ({ persisted }) => {
  if (persisted && key.get() !== keyOnLeaving) location.reload();
});

// Relative to this file, so that it holds behind a proxy that adds a prefix.
export const urlOf = (path) => new URL(`../../${path}`, import.meta.url).href;

// fetch sends each character of a header as one byte, and keys files are UTF-8.
export const asUtf8 = (text) => String.fromCharCode(...new TextEncoder().encode(text));

export const isRefusal = (reply) => reply.status === 401 || reply.status === 403;

// The gateway's own sentence, such as that a token has expired. Empty if something else answered.
export async function errorOf(reply) {
  const { error } = (await reply.json().catch(() => null)) ?? {};
  if (typeof error !== "string") return "";
  return error.startsWith("this route needs") ? "That key is not valid." : `${error.replace(/^./, (first) => first.toUpperCase())}.`;
}

export function ask(path, options = {}) {
  const headers = { ...options.headers };
  if (key.get()) headers.Authorization = `Bearer ${asUtf8(key.get())}`;
  return fetch(urlOf(path), { cache: "no-store", ...options, headers });
}
