// The frame: signs in, keeps the top bar current, and shows the page that the address names.

import { access, forgetToken, hasToken, keepToken } from "./api.js";
import { alarm } from "./concerns.js";
import { closeDialogs } from "./dialogs.js";
import { render } from "./dom.js";
import { eventsPage } from "./events.js";
import { failingPage } from "./failing.js";
import { address, compact } from "./format.js";
import { jobsPage } from "./jobs.js";
import { lettersPage } from "./letters.js";
import { pipelinePage } from "./pipeline.js";
import { go, here, moves } from "./place.js";
import { StatusFeed } from "./polling.js";
import { signInPage } from "./sign-in.js";
import { offerThemes } from "./theme.js";
import { tracePage } from "./trace.js";

const PAGES = {
  "#/": ["Pipeline", pipelinePage],
  "#/dead-letters": ["Dead letters", lettersPage],
  "#/failing": ["Failing now", failingPage],
  "#/events": ["Events", eventsPage],
  "#/trace": ["Trace", tracePage, "#/events"],
  "#/jobs": ["Jobs", jobsPage],
};
const root = document.querySelector("main");
const byId = (id) => document.getElementById(id);
const searchBox = byId("search").firstElementChild;
let session, visit, status, shown, follow;

function begin() {
  session = new AbortController();
  status = new StatusFeed(session.signal);
  status.watch(showStatus, session.signal);
  byId("sign-out").hidden = !hasToken();
  shown = null;
  showPage();
}

function end(wasRefused) {
  session.abort();
  forgetToken();
  closeDialogs();
  showLive("idle", "Signed out");
  showCounts(null);
  render(byId("alarm"));
  byId("sign-out").hidden = true;
  const submit = (token) => {
    keepToken(token);
    begin();
  };
  signInPage(root, { wasRefused, submit });
}

/** A page that calls `onMove` follows changes of its own parameters. Any other is built anew. */
function showPage() {
  if (session.signal.aborted) return;
  const { path: named, query } = here();
  const path = named in PAGES ? named : "#/";
  if (path === shown && follow) return follow(false);
  visit?.abort();
  [visit, shown, follow] = [new AbortController(), path, null];
  closeDialogs();
  const [title, page, tab = path] = PAGES[path];
  document.title = `${title} · fanline`;
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = link.hash === tab ? "page" : null;
  if (path !== "#/trace") searchBox.value = query.q ?? "";
  root.replaceChildren();
  page(root, {
    query,
    signal: AbortSignal.any([session.signal, visit.signal]),
    status,
    onMove: (listener) => (follow = listener)(true),
  });
}

function showStatus(known) {
  const { data, error, isLive, knownAt } = known;
  if (error) showLive("bad", "Offline");
  else if (isLive) showLive("good", "Live");
  else
    showLive(data ? "warn" : "idle", knownAt ? "Out of date" : data ? "No figures" : "Connecting");
  showCounts(data);
  render(byId("alarm"), shown !== "#/" && alarm(known));
}

function showCounts(data) {
  const counts = { concerns: data?.concerns.length, "open-letters": data?.dead_letters };
  for (const [id, number] of Object.entries(counts)) {
    byId(id).hidden = !number;
    byId(id).textContent = compact(number);
  }
}

function showLive(tone, text) {
  byId("live").className = `state ${tone}`;
  if (byId("live").textContent !== text) byId("live").textContent = text;
}

access.addEventListener("refused", () => session.signal.aborted || end(hasToken()));
// A question belongs to the place at which it was asked.
moves.addEventListener("leave", () => closeDialogs(".question"));
moves.addEventListener("move", () => {
  showPage();
  if (document.activeElement === document.body) root.focus({ preventScroll: true });
});
byId("search").onsubmit = (event) => {
  event.preventDefault();
  go(address("#/events", { q: searchBox.value.trim() }));
};
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  searchBox.select();
});
byId("skip").onclick = () => root.focus();
byId("sign-out").onclick = () => end(false);
offerThemes(byId("theme"));
begin();
