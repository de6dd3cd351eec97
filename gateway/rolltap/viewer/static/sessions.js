// Shows the list of sessions. The server searches, filters, sorts and pages it.

import { watch } from "./api.js";
import { fill, h } from "./dom.js";
import { count, number, percent, plural, reward, time } from "./format.js";
import { changed, go, groupLink, link, rememberList, sessionLink } from "./links.js";
import { empty, emptyStore, field, listTable, pager, picker, status } from "./widgets.js";

const SIGNALS = [["none", "Groups with no signal"], ["some", "Groups with a signal"]];
// Only links set these filters.
const CHIPS = {
  task_id: "task", group_id: "group", version: "version", served: "users of", no_run: "no run", cause: "cause", no_cause: "no cause",
  fork: "fork", rows: "rows", min_rows: "rows from",
};

const muted = (text) => h("span.muted", text);
const clipped = (text) => h("div.clip", { title: text }, text);
// The driver starts a group's ID with its run, its start and its split, which would be all that fits.
const without = (text, start) => (text.startsWith(start) ? text.slice(start.length) : text);
const afterRun = (text, run) => (text.startsWith(run) && text.slice(run.length).match(/^(?:\.\d+)?\/(.*)/s)?.[1]) || text;
const shortGroup = ({ group_id, run_id, split }) => without(afterRun(group_id, `${run_id}`), `${split}/`) || group_id;
const address = ({ session_id, row }) => sessionLink(session_id, { row });
const filterBy = (name) => (session) => session[name] && h("a.plain", { href: changed({ [name]: session[name], page: null }), title: session[name], tabindex: -1 }, session[name]);

// Each column is [class, heading, what it sorts by, its cell].
const COLUMNS = [
  ["id", "Session", "session_id", (session) => h("a.mono", { href: address(session), title: session.session_id, "data-item": true }, session.session_id)],
  ["name", "Run", "run_id", filterBy("run_id")],
  ["name", "Task", "task_id", filterBy("task_id")],
  ["name", "Group", "group_id", (session) => session.group_id && h("a", { href: groupLink(session), title: `Compare the rollouts of ${session.group_id}` }, shortGroup(session))],
  ["figure", "Step", "step", (session) => count(session.step)],
  ["state", "Status", "status", (session) => [status(session.status), muted(clipped([session.split !== "train" && session.split, session.cause].filter(Boolean).join(" · ")))]],
  ["figure.wide", "Reward", "reward", (session) => h("b", { title: session.reward }, reward(session.reward))],
  ["figure.wide.rating", "Rating", "rating", (session) => [h("b", { title: "The mean of its ratings" }, number(session.rating)), session.ratings > 1 && muted(` of ${count(session.ratings)}`)]],
  ["figure.minor", "Turns", "turns", (session) => count(session.turns)],
  ["figure.minor", "Rows", "rows", (session) => h("span", { title: session.forks }, count(session.rows))],
  ["figure.wide.minor", "Sampled", "sampled_tokens", (session) => count(session.sampled_tokens)],
  ["figure.wide.minor", "Tokens", "total_tokens", (session) => count(session.total_tokens)],
  ["figure.time", "Time", "time", (session) => muted(time(session.time))],
  ["said", "Prompt and last reply", null, (session) => [clipped(session.prompt), clipped(session.reply)]],
];
// These columns are left out of a page on which they are empty.
const OPTIONAL = ["run_id", "task_id", "group_id", "step", "rating"];

export function sessionsPage(root) {
  const numeric = (label, more) => ({ type: "number", placeholder: label, "aria-label": label, ...more });
  const search = field("q", { type: "search", placeholder: "Search IDs, tasks and causes", "aria-label": "Search", "data-key": "/" });
  const limits = [
    field("step", numeric("Step", { min: 0 })),
    field("min_reward", numeric("Reward ≥", { step: "any" })),
    field("max_reward", numeric("Reward ≤", { step: "any" })),
  ];
  const deep = h("input", { type: "checkbox", onchange: () => go(changed({ deep: deep.checked || null, page: null })) });
  const pickers = {
    run_id: picker("run_id", "All runs"),
    split: picker("split", "All splits"),
    status: picker("status", "Any status"),
    signal: picker("signal", "Any group"),
  };
  const summary = h("div.toolbar");
  const body = h("div");
  fill(root, h("div.toolbar", search, h("label", deep, "and messages"), Object.values(pickers), limits), summary, body);

  return (parameters, signal) => {
    rememberList();
    for (const input of [search, ...limits]) input.show(parameters);
    deep.checked = Boolean(parameters.deep);
    return watch("sessions", parameters, signal, (data, store) => {
      for (const [name, select] of Object.entries(pickers)) select.show(data.choices[name] ?? SIGNALS, parameters);
      const filtered = Object.keys(parameters).some((name) => !["sort", "order", "page", "deep"].includes(name));
      fill(summary,
        h("h1", data.groups !== null && `${plural(data.groups, "group")}, with `, plural(data.total, "session")),
        data.searched !== null && muted(`so far, with ${percent(data.searched)} searched`),
        chips(parameters),
        filtered && h("a", { href: link("sessions") }, "Clear filters"),
        h("div.end", pager(data)),
      );
      if (data.total) fill(body, table(data.sessions, parameters));
      else fill(body, store.sessions ? nothingFound(parameters, data) : emptyStore(store));
    });
  };
}

function chips(parameters) {
  return Object.entries(CHIPS).filter(([name]) => name in parameters).map(([name, label]) =>
    h("a.tag", { href: changed({ [name]: null, page: null }), title: "Remove this filter" }, name.startsWith("no_") ? `${label} ×` : `${label} ${parameters[name]} ×`));
}

function nothingFound({ q, deep }, { searched }) {
  if (searched !== null) return empty("Searching…");
  const deeper = h("a", { href: changed({ deep: true }) }, "Search messages and metadata too");
  return empty("No session matches", q && !deep ? deeper : "Loosen a filter, or clear them all.");
}

function table(sessions, { sort = "time", order = "descending" }) {
  const isEmpty = (key) => key !== sort && OPTIONAL.includes(key) && sessions.every((session) => session[key] === null);
  const columns = COLUMNS
    .filter(([kind, , key]) => (kind === "said" ? "prompt" in sessions[0] : !isEmpty(key)))
    // A narrow window hides minor columns, but not the one that the list is sorted by.
    .map(([kind, name, key, cell]) => [key === sort ? kind.replace(".minor", "") : kind, name, key, cell]);
  return listTable(columns, sessions, { sort, order }, address);
}
