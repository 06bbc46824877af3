// What interrupts the reader: dialogs, questions and toasts.

import { h } from "./dom.js";
import { button, sentence } from "./parts.js";

const TOAST_MS = 6000;

/** The browser traps focus in it, closes it on Escape, and then gives focus back. */
export function openDialog(kind, label, ...content) {
  const dialog = h("dialog", { class: kind, "aria-label": label }, content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

/**
 * Resolves to the values of `fields` (label and input attributes, by name), or null for a no.
 * Focus starts on the answer that changes nothing.
 */
export function ask(question, consequence, { verb, tone = "primary", fields = {} }) {
  let answers = null;
  const onsubmit = (event) => {
    event.preventDefault();
    answers = Object.fromEntries(new FormData(event.target));
    dialog.close();
  };
  const dialog = openDialog(
    "question",
    question,
    h("h2", question),
    h("p", consequence),
    h(
      "form.stack",
      { onsubmit },
      Object.entries(fields).map(([name, [label, input]]) =>
        h("label", label, h("input", { name, ...input })),
      ),
      h(
        ".actions",
        button("Cancel", () => dialog.close(), { autofocus: true }),
        h("button", { class: tone }, verb),
      ),
    ),
  );
  return closed(dialog).then(() => answers);
}

export const closed = (dialog) =>
  new Promise((resolve) => dialog.addEventListener("close", resolve));

export function toast(text, tone = "good") {
  const note = h("p.toast", { class: tone }, sentence(text));
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), tone === "bad" ? 2 * TOAST_MS : TOAST_MS);
}

/** Waits for a request, and says how it went. */
export async function report(request, success) {
  try {
    await request;
    toast(success);
  } catch (error) {
    toast(error.message, "bad");
  }
}
