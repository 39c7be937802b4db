// Finds models and aliases by name or state.

import { byId } from "./dom.js";
import { stateOn } from "./models.js";

const words = () => byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);

export const isFiltering = () => words().length > 0;

// The headline may name the state of one replica or target, where the row says only "degraded".
function statesOf({ state, versions = [], targets = [] }) {
  const parts = [...versions.flatMap((version) => version.replicas).map(stateOn), ...targets.map((target) => target.state)];
  return [state, ...parts.filter((each) => each !== "healthy")];
}

// 0 for the very name, and Infinity for no match.
function distance(entry) {
  const name = entry.name.toLowerCase();
  const ofWord = (word) => {
    const ways = [name === word, name.startsWith(word), name.includes(word), statesOf(entry).some((state) => state.includes(word))];
    return ways.includes(true) ? ways.indexOf(true) : Infinity;
  };
  return words().reduce((sum, word) => sum + ofWord(word), 0);
}

// The best first.
export const matching = (entries) =>
  entries
    .map((entry) => [distance(entry), entry])
    .filter(([far]) => far < Infinity)
    .sort(([one], [other]) => one - other)
    .map(([, entry]) => entry);

// With the filter at the top, a phone's keyboard does not cover what follows it.
export function scrollToBest({ models, aliases }) {
  const [best] = matching([...models, ...aliases]);
  byId("models").scrollIntoView();
  document.querySelector(`.${aliases.includes(best) ? "aliases" : "models"} tbody`)?.scrollIntoView({ block: "nearest" });
}
