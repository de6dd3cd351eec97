// Shows the page that the address names, and looks after what all pages share: notices, theme and keys.

import { fill, h, hideTip } from "./dom.js";
import { count, percent, plural } from "./format.js";
import { groupPage } from "./group.js";
import { current, taskLink } from "./links.js";
import { overviewPage } from "./overview.js";
import { releasesPage } from "./releases.js";
import { sessionPage } from "./session.js";
import { sessionsPage } from "./sessions.js";
import { taskPage } from "./task.js";
import { tasksPage } from "./tasks.js";
import { empty } from "./widgets.js";

// A page fills an element with its frame, and returns what shows it for some parameters until a signal aborts.
const PAGES = new Map([
  ["", overviewPage], ["sessions", sessionsPage], ["group", groupPage], ["session", sessionPage], ["releases", releasesPage],
  ["tasks", tasksPage], ["task", taskPage],
]);
const THEME = "rolltap-theme";

const main = document.querySelector("main");
const troubles = h("div");
const progress = h("div");
fill(document.querySelector("#notices"), troubles, progress);

let shown = {};
// Each address's scroll position and chosen item are kept here. A page is drawn too late for the browser to restore them.
const places = new Map();
let placeToRestore = null;

const items = () => [...main.querySelectorAll("[data-item]")];
const chosenItem = () => document.activeElement.closest("tr, .rollout")?.querySelector("[data-item]") ?? document.activeElement;

function unknownPage(root) {
  return () => fill(root, empty("There is no such page", h("a", { href: "#/" }, "Go to the overview")));
}

function route() {
  const { page, parameters } = current();
  // Another session, group or task starts afresh, so that nothing of the last one stands under its name.
  const name = JSON.stringify([page, page === "session" && parameters.id, page === "group" && parameters, page === "task" && taskLink(parameters)]);
  places.set(shown.address, { top: scrollY, item: chosenItem().getAttribute("href") });
  placeToRestore = history.state?.visited ? places.get(location.hash) : null;
  history.replaceState({ visited: true }, "");
  shown.leave?.abort();
  hideTip();
  fill(troubles);
  if (name !== shown.name) {
    fill(main);
    shown = { name, show: (PAGES.get(page) ?? unknownPage)(main) };
    document.title = "Rolltap";
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  const section = page === "session" || page === "group" ? "sessions" : page === "task" ? "tasks" : page || "overview";
  for (const link of document.querySelectorAll("[data-page]")) {
    link.ariaCurrent = link.dataset.page === section ? "page" : null;
  }
  shown.address = location.hash;
  shown.leave = new AbortController();
  shown.show(parameters, shown.leave.signal);
}

addEventListener("store", ({ detail: store }) => {
  fill(document.querySelector("#store"),
    store.open > 0 && h("a.status", { href: "#/sessions?status=open", "data-status": "open" }, `${count(store.open)} open`),
    h("span.clip.muted", { title: store.name }, [store.name.split("/").at(-1), ...store.models].join(" · ")),
  );
  fill(progress,
    store.progress !== null && h("p.notice", `Reading the store, newest first: ${percent(store.progress)} done. The figures cover that part.`),
    store.damaged > 0 && h("p.notice.bad", `${plural(store.damaged, "shard")} left out. ${store.damage.join(" ")}`),
  );
});

addEventListener("drawn", () => {
  if (!placeToRestore) return;
  const { top, item } = placeToRestore;
  placeToRestore = null;
  scrollTo(0, top);
  if (document.activeElement === main) items().find((element) => element.getAttribute("href") === item)?.focus({ preventScroll: true });
});

addEventListener("trouble", ({ detail: error }) => {
  fill(troubles, error && h(error.code === "still_reading" ? "p.notice" : "p.notice.bad", error.message));
});

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
}

document.querySelector("#theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem(THEME) ?? system) === "dark" ? "light" : "dark";
  if (next === system) localStorage.removeItem(THEME);
  else localStorage.setItem(THEME, next);
  applyTheme();
};
document.querySelector("#help").onclick = () => document.querySelector("#help-dialog").showModal();

/** Return the item before or after the chosen one, or with none chosen the first in view. */
function neighbour(move) {
  const all = items();
  const index = all.indexOf(chosenItem());
  return index < 0 ? all.find((item) => item.getBoundingClientRect().top > 0) ?? all[0] : all[Math.max(0, index + move)];
}

// An element with `data-key` is that key's target, and j and k go through those with `data-item`.
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.target.matches("input:not([type=checkbox]), select")) {
    if (event.key === "Escape" || (event.key === "Enter" && event.target.matches("input"))) {
      event.preventDefault();
      event.target.blur();
    }
    return;
  }
  const move = { j: 1, k: -1 }[event.key];
  const target = move
    ? neighbour(move)
    : [...document.querySelectorAll("[data-key]")].find((element) => element.dataset.key === event.key);
  if (!target) return;
  event.preventDefault();
  if (move || target.matches("input")) target.focus();
  else target.click();
});

addEventListener("hashchange", route);
addEventListener("scroll", hideTip, { passive: true });
history.scrollRestoration = "manual";
applyTheme();
route();
