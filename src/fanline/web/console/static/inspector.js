// One dead letter: its error, its attempts and its body, which can be edited.

import { call, get, save } from "./api.js";
import { ask, closed, openDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { address, count, counted, moment } from "./format.js";
import { button, facts, failure, letterState, loading, sentence } from "./parts.js";
import { discard, replay } from "./resolve.js";

/** Resolves when the reader closes it. */
export function inspect(id) {
  const path = `dead-letters/${encodeURIComponent(id)}`;
  const [standing, content] = [h("span"), h(".stack", loading())];
  const close = button("Close", () => dialog.close());
  const dialog = openDialog(
    "sheet",
    `Letter ${id}`,
    h("header.title", h("h2", `Letter ${id}`), standing, close),
    content,
  );

  async function show(change, notice) {
    try {
      await change;
      const letter = await get(path);
      standing.replaceChildren(letterState(letter.state));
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
    return [
      letter.state === "open" &&
        h(
          ".actions.start",
          button("Replay", () => show(replay(one, 1)), {
            class: "primary",
            disabled: Boolean(letter.flaw),
          }),
          button("Discard", () => show(discard(one, 1))),
        ),
      h("p.notice.bad.error", h("strong", letter.error_type), " ", letter.error),
      letter.flaw && h("p.notice.warn", sentence(`Edit it before a replay. ${letter.flaw}`)),
      summary(letter),
      body(letter),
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
          small("Download", () =>
            save(`${path}/body`, {}, `dead-letter-${letter.id}.json`).catch((error) =>
              section.append(failure(error)),
            ),
          ),
        ),
      ),
      h("pre", { tabindex: 0, "aria-label": "Body" }, letter.preview),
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
        show(null, "Saved. The original is kept.");
      } catch (error) {
        trouble.replaceChildren(failure(error));
      }
    };
    // Escape would close the dialog, and the typed text would go with it.
    const onkeydown = (event) =>
      event.key === "Escape" && text.value !== letter.preview && event.preventDefault();
    content.querySelector(".actions.start").hidden = true;
    section.replaceWith(
      h(
        "form.part",
        { onsubmit, onkeydown },
        h("h3", "Body"),
        text,
        trouble,
        h(
          ".actions",
          button("Cancel", () => show()),
          h("button.primary", "Save"),
        ),
      ),
    );
    text.focus();
  }

  show();
  return closed(dialog).then(() => false);
}

function summary(letter) {
  return facts({
    Consumer: letter.consumer && `${letter.consumer}${letter.vip ? ", vip lane" : ""}`,
    Type: letter.event_type,
    Event:
      letter.event_id &&
      h("a.mono", { href: address("#/trace", { event_id: letter.event_id }) }, letter.event_id),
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
