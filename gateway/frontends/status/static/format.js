// Numbers and times, as people read them.

export const NONE = "–";

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });

export const number = (value) => (value >= 10 ? WHOLE : SHORT).format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? NONE : `${number(100 * share)}%`);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function millis(ms) {
  if (ms == null) return NONE;
  return ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`;
}

export function clock(time) {
  const date = new Date(time);
  const today = date.toDateString() === new Date().toDateString();
  return (today ? "" : `${DAY.format(date)}, `) + TIME.format(date);
}

// `now` is the gateway's, since the browser's clock may be wrong.
export function ago(time, now) {
  const seconds = Math.max((new Date(now) - new Date(time)) / 1000, 0);
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit} ago`;
}
