// The frame: signs in, keeps the top bar current, and shows the page that the address names.

import { access, forgetToken, hasToken, keepToken } from "./api.js";
import { closeDialogs } from "./dialogs.js";
import { compact } from "./format.js";
import { jobsPage } from "./jobs.js";
import { lettersPage } from "./letters.js";
import { pipelinePage } from "./pipeline.js";
import { StatusFeed } from "./polling.js";
import { signInPage } from "./sign-in.js";
import { offerThemes } from "./theme.js";
import { tracePage } from "./trace.js";

const PAGES = {
  "#/": ["Pipeline", pipelinePage],
  "#/dead-letters": ["Dead letters", lettersPage],
  "#/trace": ["Trace", tracePage],
  "#/jobs": ["Jobs", jobsPage],
};
const root = document.querySelector("main");
const byId = (id) => document.getElementById(id);
let session, visit, status;

function begin() {
  session = new AbortController();
  status = new StatusFeed(session.signal);
  status.watch(showStatus, session.signal);
  byId("sign-out").hidden = !hasToken();
  showPage();
}

function end(wasRefused) {
  session.abort();
  forgetToken();
  closeDialogs();
  showLive("idle", "Signed out");
  byId("sign-out").hidden = byId("open-letters").hidden = true;
  const submit = (token) => {
    keepToken(token);
    begin();
  };
  signInPage(root, { wasRefused, submit });
}

function showPage() {
  if (session.signal.aborted) return;
  visit?.abort();
  visit = new AbortController();
  closeDialogs();
  const [, named, query] = location.hash.match(/^([^?]*)(.*)$/);
  const path = named in PAGES ? named : "#/";
  const [title, page] = PAGES[path];
  document.title = `${title} · fanline`;
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = link.hash === path ? "page" : null;
  root.replaceChildren();
  page(root, {
    query: Object.fromEntries(new URLSearchParams(query)),
    signal: AbortSignal.any([session.signal, visit.signal]),
    status,
  });
}

function showStatus({ data, error }) {
  if (error) showLive("bad", "Offline");
  else showLive(data ? "good" : "idle", data ? "Live" : "Connecting");
  byId("open-letters").hidden = !data?.dead_letters;
  byId("open-letters").textContent = compact(data?.dead_letters);
}

function showLive(tone, text) {
  byId("live").className = `state ${tone}`;
  if (byId("live").textContent !== text) byId("live").textContent = text;
}

access.addEventListener("refused", () => session.signal.aborted || end(hasToken()));
addEventListener("hashchange", () => {
  showPage();
  if (document.activeElement === document.body) root.focus({ preventScroll: true });
});
byId("skip").onclick = () => root.focus();
byId("sign-out").onclick = () => end(false);
offerThemes(byId("theme"));
begin();
