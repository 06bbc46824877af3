// One dead letter: its error, its attempts and its body, which can be edited.

import { call, get, save } from "./api.js";
import { ask, closed, openDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { count, counted, moment } from "./format.js";
import { button, eventLink, facts, failure, letterState, loading, sentence } from "./parts.js";
import { guardPlace } from "./place.js";
import { discard, replay, replayOne } from "./resolve.js";

/** Returns its dialog. `changed` is called when the letter may have changed. */
export function inspect(id, changed) {
  const path = `dead-letters/${encodeURIComponent(id)}`;
  const [standing, content] = [h("span"), h(".stack", loading())];
  let hasDraft = () => false;
  const mayDrop = async () =>
    !hasDraft() ||
    ask("Drop your edit?", "What you typed has not been saved.", {
      verb: "Drop it",
      tone: "danger",
      no: "Keep editing",
    });
  const leave = async () => (await mayDrop()) && dialog.close();
  const close = button("Close", leave);
  const dialog = openDialog(
    "sheet",
    `Letter ${id}`,
    h("header.title", h("h2", `Letter ${id}`), standing, close),
    content,
  );
  // The key is caught too, since a browser lets a page refuse only the first of two Escapes.
  dialog.oncancel = dialog.onkeydown = (event) => {
    if (!hasDraft() || (event.type === "keydown" && event.key !== "Escape")) return;
    event.preventDefault();
    leave();
  };
  const shown = new AbortController();
  guardPlace(() => hasDraft(), mayDrop, shown.signal);
  closed(dialog).then(() => {
    hasDraft = () => false;
    shown.abort();
  });

  async function show(change, notice) {
    try {
      if (await change) changed();
      const letter = await get(path);
      hasDraft = () => false;
      standing.replaceChildren(letterState(letter));
      content.replaceChildren(
        ...[notice && h("p.notice.good", { role: "status" }, notice), ...sections(letter)].filter(
          Boolean,
        ),
      );
    } catch (error) {
      content.querySelectorAll(".loading, [role=alert]").forEach((part) => part.remove());
      content.prepend(failure(error));
    }
    if (!dialog.contains(document.activeElement))
      (content.querySelector("button") ?? close).focus();
  }

  function sections(letter) {
    const one = { id: letter.id, as_of: letter.at };
    const lacksQueue = letter.foreign && !letter.queue;
    return [
      letter.state === "open" &&
        h(
          ".actions.start",
          button("Replay", () => show((lacksQueue ? replay : replayOne)(one)), {
            class: "primary",
            disabled: Boolean(letter.flaw),
          }),
          button("Discard", () => show(discard(one))),
        ),
      h("p.notice.bad.error", h("strong", letter.error_type), " ", letter.error),
      letter.flaw && h("p.notice.warn", sentence(`Edit it before a replay. ${letter.flaw}`)),
      summary(letter),
      body(letter),
      letter.original_body_bytes !== null && original(letter),
      letter.history.length > 0 &&
        story(
          "Attempts",
          letter.history.map(({ at, attempt, error }) => [at, `${attempt}. ${error}`]),
        ),
      letter.actions.length > 0 &&
        story(
          "Actions",
          letter.actions.map(({ at, action, actor, note }) => [
            at,
            `${action} by ${actor} ${note}`,
          ]),
        ),
      letter.traceback && folded("Traceback", letter.traceback),
      folded(
        "Headers and properties",
        JSON.stringify({ headers: letter.headers, properties: letter.properties }, null, 2),
      ),
    ];
  }

  function body(letter) {
    const [edited, open] = [letter.original_body_bytes !== null, letter.state === "open"];
    const small = (label, action) => button(label, action, { class: "small" });
    const restore = async () => {
      if (
        await ask("Undo all edits?", "The body becomes what it was when the event died.", {
          verb: "Undo the edits",
        })
      ) {
        show(call("POST", `${path}/restore`), "The original body is back.");
      }
    };
    const section = h(
      "section.part",
      h(
        "header",
        h("h3", `Body, ${counted(letter.body_bytes, "byte")}${edited ? ", edited" : ""}`),
        h(
          ".actions",
          open && letter.etag && small("Edit", () => edit(letter, section)),
          open && edited && small("Undo edits", restore),
          download("Download", {}, `dead-letter-${letter.id}.json`),
        ),
      ),
      h("pre", { tabindex: 0, role: "group", "aria-label": "Body" }, letter.preview),
      !letter.etag &&
        h(
          "p.note",
          sentence(
            `This is its beginning. A body so large is edited with \`fanline dlq edit ${letter.id}\`.`,
          ),
        ),
    );
    return section;
  }

  function original(letter) {
    const file = `dead-letter-${letter.id}-original.json`;
    return h(
      "section.part",
      h(
        "header",
        h("h3", `Original body, ${counted(letter.original_body_bytes, "byte")}`),
        download("Download the original", { original: true }, file),
      ),
      h(
        "pre",
        { tabindex: 0, role: "group", "aria-label": "Original body" },
        letter.original_preview,
      ),
    );
  }

  function download(label, query, file) {
    const action = ({ target }) =>
      save(`${path}/body`, query, file).catch((error) =>
        target.closest("section").append(failure(error)),
      );
    return button(label, action, { class: "small" });
  }

  /** The text goes to the server as typed: parsing it here would round large numbers. */
  function edit(letter, section) {
    const rows = Math.min(letter.preview.split("\n").length + 1, 22);
    const text = h("textarea", { rows, spellcheck: "false", "aria-label": "Body" }, letter.preview);
    const trouble = h(".failure");
    const onsubmit = async (event) => {
      event.preventDefault();
      try {
        await call("PUT", `${path}/body`, {
          body: text.value,
          headers: { "If-Match": letter.etag },
        });
        show(true, "Saved. The original is kept.");
      } catch (error) {
        trouble.replaceChildren(failure(error));
      }
    };
    const untouched = text.value;
    hasDraft = () => text.value !== untouched;
    content.querySelector(".actions.start").hidden = true;
    section.replaceWith(
      h(
        "form.part",
        { onsubmit },
        h("h3", "Body"),
        text,
        trouble,
        h(
          ".actions",
          button("Cancel", async () => (await mayDrop()) && show()),
          h("button.primary", "Save"),
        ),
      ),
    );
    text.focus();
  }

  show();
  return dialog;
}

function summary(letter) {
  return facts({
    Consumer: letter.consumer && `${letter.consumer}${letter.vip ? ", vip lane" : ""}`,
    Source: letter.source,
    "Returns to": letter.queue,
    Type: letter.event_type,
    Task: letter.task,
    ...(letter.foreign
      ? { Message: letter.event_id }
      : { Event: letter.event_id && eventLink(letter.event_id) }),
    Reason: letter.reason,
    Attempts: `${count(letter.attempts)}${letter.replays ? `, after ${counted(letter.replays, "replay")}` : ""}`,
    Died: moment(letter.dead_at),
    Done: letter.done_at && moment(letter.done_at),
    Place: letter.place && h("span.mono", letter.place),
  });
}

const story = (title, lines) =>
  h(
    "section.part",
    h("h3", title),
    h(
      "ol.story",
      lines.map(([at, text]) => h("li", h("time", moment(at)), h("span", text))),
    ),
  );
const folded = (title, text) => h("details", h("summary", title), h("pre", { tabindex: 0 }, text));
