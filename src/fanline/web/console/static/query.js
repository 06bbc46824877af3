// What the search box understands.

import { instant, saidTime } from "./format.js";

const NAMES = ["key", "id", "type"];

/** A word of the search box that stands for this value, whatever is in it. */
export const term = (name, value) =>
  `${name}:${/[\s"]/.test(value) ? JSON.stringify(value) : value}`;

const unquoted = (text) =>
  text.replace(/"((?:[^"\\]|\\.)*)"/g, (_, inside) => inside.replace(/\\(.)/g, "$1"));

/**
 * The filters that a text may mean, the likeliest first. What has no prefix and no `=` may be a
 * key, an id or a type. `types` are those that are known to exist.
 */
export function readings(text, types) {
  const [filters, bare] = [{ where: [] }, []];
  for (const word of text.match(/(?:"(?:[^"\\]|\\.)*"|\S)+/g) ?? []) {
    const [, prefix, value] = word.match(/^(id|key|type|since|until):(.+)/s) ?? [];
    if (prefix in filters) throw new Error(`Give \`${prefix}:\` only once.`);
    if (prefix)
      filters[prefix] = NAMES.includes(prefix) ? unquoted(value) : instant(unquoted(value));
    else if (/^[^"=]+=./.test(word)) filters.where.push(unquoted(word));
    else bare.push(unquoted(word));
  }
  if (!bare.length) return [filters];
  const word = bare.join(" ");
  // An index finds a key or an id at once, while a type that does not exist takes the whole log.
  const names = new Set(types.includes(word) ? ["type", ...NAMES] : NAMES);
  const found = [...names].filter((name) => !(name in filters));
  if (!found.length) throw new Error(`“${word}” means nothing beside an id, a key and a type.`);
  return found.map((name) => ({ ...filters, [name]: word }));
}

export function inWords({ where = [], since, until, ...named }) {
  const parts = [
    ...Object.entries(named).map(([name, value]) => `the ${name} ${value}`),
    ...where.map((condition) => `the field ${condition}`),
  ];
  return [
    "Events",
    parts.length > 0 && `with ${parts.join(" and ")}`,
    since && `since ${saidTime(since)}`,
    until && `before ${saidTime(until)}`,
  ]
    .filter(Boolean)
    .join(" ");
}
