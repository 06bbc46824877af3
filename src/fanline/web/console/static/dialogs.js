// What interrupts the reader: dialogs, questions, sheets and toasts.

import { h, render } from "./dom.js";
import { button, failure, loading, sentence } from "./parts.js";
import { go, here, hereWith } from "./place.js";

const TOAST_MS = 6000;

/** The browser traps focus in it, closes it on Escape, and then gives focus back. */
export function openDialog(kind, label, ...content) {
  const dialog = h("dialog", { class: kind, "aria-label": label, tabindex: -1 }, content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function openSheet(title, content) {
  const close = button("Close", () => dialog.close());
  const dialog = openDialog("sheet", title, h("header.title", h("h2", title), close), content);
  return dialog;
}

export function closeDialogs(which = "dialog") {
  for (const dialog of document.querySelectorAll(which)) dialog.close();
}

export const closed = (dialog) =>
  new Promise((resolve) => dialog.addEventListener("close", resolve));

/**
 * Shows a sheet for as long as the address has the parameter `name`. `open(value)` returns its
 * dialog. Returns the function to call when the address has changed.
 */
export function sheetFor(name, open) {
  let shown, dialog;
  return () => {
    const { path, query } = here();
    if (query[name] === shown) return;
    dialog?.close();
    if (!(shown = query[name])) return;
    const mine = (dialog = open(shown));
    closed(mine).then(() => {
      if (mine === dialog && here().path === path && here().query[name])
        go(hereWith({ [name]: null }));
    });
  };
}

/**
 * Resolves to the values of `fields` (label and input attributes, by name), or null for a no.
 * Focus starts on the answer that changes nothing.
 */
export function ask(question, consequence, options) {
  return askAfter(question, () => ({ question, consequence }), options);
}

/**
 * Asks once `look(signal, showMeanwhile)` has found out what the action would touch. That resolves to the
 * `question`, its `consequence`, what is `touched`, and `nothing` if there is nothing to agree to.
 * It may add `fields`, and a better action to take `instead`, which is then among the answers.
 */
export function askAfter(label, look, { verb, tone = "primary", fields = {}, no = "Cancel" }) {
  let answers = null;
  const onsubmit = (event) => {
    event.preventDefault();
    answers = Object.fromEntries(new FormData(event.target, event.submitter));
    dialog.close();
  };
  const inputs = (named = {}) =>
    Object.entries(named).map(([name, [text, input]]) =>
      h("label", { "data-key": name }, text, h("input", { name, ...input })),
    );
  const [body, form] = [h(".stack"), h("form.stack", { onsubmit })];

  function draw({ question = label, consequence, touched, nothing, instead, fields: more }) {
    render(body, h("h2", question), touched, consequence && h("p.consequence", consequence));
    render(
      form,
      inputs({ ...more, ...fields }),
      h(
        ".actions",
        button(no, () => dialog.close(), { autofocus: true }),
        h("button", { class: !instead && tone, disabled: nothing }, verb),
        instead && h("button.primary", { name: "instead", value: "yes" }, instead),
      ),
    );
  }

  draw({ touched: loading(), nothing: true });
  const [dialog, looking] = [openDialog("question", label, body, form), new AbortController()];
  Promise.resolve(look(looking.signal, (touched) => draw({ touched, nothing: true }))).then(
    (found) => {
      dialog.setAttribute("aria-label", found.question);
      draw(found);
    },
    (error) => draw({ touched: failure(error), nothing: true }),
  );
  return closed(dialog).then(() => {
    looking.abort();
    return answers;
  });
}

export function toast(text, tone = "good") {
  const note = h("p.toast", { class: tone }, sentence(text));
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), tone === "good" ? TOAST_MS : 2 * TOAST_MS);
}

/** Waits for a request, and says how it went. `outcome` is a text, or gives one and its tone. */
export async function report(request, outcome) {
  try {
    const answer = await request;
    toast(...(outcome instanceof Function ? outcome(answer) : [outcome]));
  } catch (error) {
    toast(error.message, "bad");
  }
}
