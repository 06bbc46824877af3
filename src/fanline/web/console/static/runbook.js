// A concern's section of the runbook. The server has the text, so no internet is needed.

import { get } from "./api.js";
import { openSheet } from "./dialogs.js";
import { h, render } from "./dom.js";
import { failure, loading, sentence, table } from "./parts.js";

export function showRunbook(kind) {
  const content = h(".stack", loading());
  get(`runbook/${encodeURIComponent(kind)}`).then(
    ({ title, markdown }) => render(content, h("h3", title), blocks(markdown)),
    (error) => render(content, failure(error)),
  );
  return openSheet("Runbook", content);
}

/** As much of Markdown as the runbook uses. Its links lead into the manual, so they become text. */
function blocks(markdown) {
  return markdown
    .split(/^```.*\n?/m)
    .map((part, index) =>
      index % 2
        ? h("pre.commands", { tabindex: 0 }, part.trimEnd())
        : part.split(/\n\n+/).map((text) => text.trim() && block(text.trim())),
    );
}

const inline = (text) =>
  sentence(text.replace(/\[([^\]]+)\]\([^)]+\)/g, "$1").replaceAll("**", ""));

function block(text) {
  if (text.startsWith("|")) {
    const [columns, , ...rows] = text
      .split("\n")
      .map((line) => line.split(/\s*(?<!\\)\|\s*/).slice(1, -1));
    const cells = rows.map((row, key) => ({ key, cells: row.map(inline) }));
    return h(".card", table(columns.join(", "), columns, cells));
  }
  const [before, ...items] = text.split(/^(?:-|\d+\.) /m);
  if (before) return h("p", inline(text));
  return h(
    text.startsWith("-") ? "ul.listed" : "ol.listed",
    items.map((item) => h("li", inline(item))),
  );
}
