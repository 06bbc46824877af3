// Numbers, times and addresses as the console writes them.

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
];

export const count = (number) => (number == null ? "–" : whole.format(number));
export const compact = (number) => (number == null ? "–" : short.format(number));
export const plural = (number, noun) => `${noun}${number === 1 ? "" : "s"}`;
export const counted = (number, noun) => `${count(number)} ${plural(number, noun)}`;
export const sum = (items, pick) => items.reduce((total, item) => total + (pick(item) ?? 0), 0);

export function rate(perSecond) {
  return perSecond > 0 && perSecond < 10 ? perSecond.toFixed(1) : count(perSecond);
}

export function span(seconds) {
  for (const [unit, length] of UNITS) {
    if (seconds >= 2 * length) return `${count(seconds / length)} ${unit}`;
  }
  if (seconds > 0 && seconds < 0.01) return `${compact(Math.round(seconds * 10_000) / 10)} ms`;
  return seconds < 1 ? `${count(seconds * 1000)} ms` : `${count(seconds)} s`;
}

export function relative(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  if (Math.abs(seconds) < 1) return "just now";
  return seconds > 0 ? `${span(seconds)} ago` : `in ${span(-seconds)}`;
}

export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
export const moment = (time) => `${new Date(time).toLocaleDateString("sv")} ${clock(time)}`;

/** The time of day, with the date unless that is today. */
export const stamp = (time) =>
  new Date(time).toDateString() === new Date().toDateString() ? clock(time) : moment(time);

/** A typed time for the server. One without a zone is in the browser's, as all shown times are. */
export function instant(text) {
  const [, day, time] = text.match(/^(\d{4}-\d\d-\d\d)?[ T]?(\d\d:\d\d(?::\d\d)?)?$/) ?? [];
  const date = new Date(`${day ?? new Date().toLocaleDateString("sv")}T${time ?? "00:00"}`);
  return (day || time) && !isNaN(date) ? date.toISOString().replace(".000", "") : text;
}

/** The reverse of `instant`. */
export const typedTime = (text = "") =>
  /^[\d-]+T[\d:]+Z$/.test(text) && !isNaN(new Date(text)) ? moment(text) : text;

export const saidTime = (text) => (/^\d{4}-/.test(text) ? typedTime(text) : `${text} ago`);

/** `path?query`, without the parameters that are empty. An array repeats its name. */
export function address(path, parameters = {}) {
  const given = Object.entries(parameters)
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}
