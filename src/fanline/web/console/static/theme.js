// Light or dark: the system's choice, until the reader picks the other.

import { render, svg } from "./dom.js";

const KEY = "fanline.theme";
const system = matchMedia("(prefers-color-scheme: dark)");
const MOON = "M16.5 11.5A7 7 0 0 1 8.5 3.5a7 7 0 1 0 8 8z";
const SUN =
  "M10 6.5a3.5 3.5 0 1 0 0 7 3.5 3.5 0 0 0 0-7zM10 2v1.5M10 16.5V18M2 10h1.5M16.5 10H18M4.3 4.3l1.1 1.1M14.6 14.6l1.1 1.1M4.3 15.7l1.1-1.1M14.6 5.4l1.1-1.1";

export function offerThemes(toggle) {
  const preferred = () => (system.matches ? "dark" : "light");
  const other = () => ((localStorage.getItem(KEY) ?? preferred()) === "dark" ? "light" : "dark");

  function apply() {
    document.documentElement.dataset.theme = localStorage.getItem(KEY) ?? "";
    toggle.ariaLabel = toggle.title = `Switch to the ${other()} theme`;
    render(
      toggle,
      svg(
        "svg.icon",
        { viewBox: "0 0 20 20" },
        svg("path", { d: other() === "dark" ? MOON : SUN }),
      ),
    );
  }

  toggle.onclick = () => {
    if (other() === preferred()) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, other());
    apply();
  };
  system.addEventListener("change", apply);
  apply();
}
