// Asks for the admin token.

import { h } from "./dom.js";
import { failure } from "./parts.js";

export function signInPage(root, { wasRefused, submit }) {
  // With no name, the field could not reach a URL even if the form were sent.
  const token = h("input", {
    id: "token",
    type: "password",
    required: true,
    autocomplete: "current-password",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    submit(token.value.trim());
  };
  root.replaceChildren(
    h(
      "form.card.sign-in",
      { onsubmit },
      h("h1", "Sign in"),
      h(
        "p",
        "Enter the value of ",
        h("code", "FANLINE_ADMIN_TOKEN"),
        ". It is kept until you close this tab.",
      ),
      wasRefused && failure(new Error("The server refused that token.")),
      h("label", "Admin token", token),
      h("button.primary", "Sign in"),
    ),
  );
  token.focus();
}
