// The reader's place: the filter, the open rows and the scroll position.
// The browser cannot restore it, since the rows arrive after the page has loaded.

import { PLACE } from "./api.js";
import { byId } from "./dom.js";

const isReturn = ["reload", "back_forward"].includes(performance.getEntriesByType("navigation")[0]?.type);
const left = (isReturn && JSON.parse(sessionStorage.getItem(PLACE))) || {};

export const openModels = new Set(left.openModels);
export const wholeLists = new Set(left.wholeLists);
byId("filter").value = left.filter ?? "";

let owner = left.tenant;

// A filter may name another tenant's model.
export function placeBelongsTo(tenant) {
  if (owner !== undefined && owner !== tenant) forgetPlace();
  owner = tenant;
}

export function forgetPlace() {
  openModels.clear();
  wholeLists.clear();
  byId("filter").value = "";
}

// Call it once the rows are there.
export function scrollToPlace() {
  if (left.address === location.href) scrollTo(0, left.scrollY);
  else if (location.hash) byId(location.hash.slice(1))?.scrollIntoView();
}

addEventListener("pagehide", () => {
  if (byId("report").hidden) return;
  const opened = { openModels: [...openModels], wholeLists: [...wholeLists] };
  sessionStorage.setItem(PLACE, JSON.stringify({ tenant: owner, address: location.href, scrollY, filter: byId("filter").value, ...opened }));
});
