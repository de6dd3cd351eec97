// The list of sessions. The server searches, filters, sorts and pages it.

import { watch } from "./api.js";
import { fill, h } from "./dom.js";
import { count, percent, plural, reward, time } from "./format.js";
import { changed, go, groupLink, link, sessionLink } from "./links.js";
import { empty, emptyStore, pager, picker, status } from "./widgets.js";

const TYPING_MS = 200;
const SIGNALS = [["none", "Groups with no signal"], ["some", "Groups with a signal"]];
// The filters that only links set.
const CHIPS = {
  task_id: "task", group_id: "group", version: "version", cause: "cause", no_cause: "no cause", fork: "fork", rows: "rows", min_rows: "rows from",
};

const muted = (text) => h("span.muted", text);
const clipped = (text) => h("div.clip", { title: text }, text);
// The driver starts a group's ID with its run, its start and its split, which would be all that fits.
const without = (text, start) => (text.startsWith(start) ? text.slice(start.length) : text);
const afterRun = (text, run) => (text.startsWith(run) ? text.slice(run.length).replace(/^(\.\d+)?\//, "") : text);
const shortGroup = ({ group_id, run_id, split }) => without(afterRun(group_id, `${run_id}`), `${split}/`) || group_id;

// Each is [class, heading, what it sorts by, its cell].
const COLUMNS = [
  ["id", "Session", "session_id", (one) => h("a.mono", { href: sessionLink(one.session_id), title: one.session_id, "data-item": true }, one.session_id)],
  ["name", "Task", "task_id", (one) => one.task_id && h("a.plain", { href: changed({ task_id: one.task_id, page: null }), title: one.task_id, tabindex: -1 }, one.task_id)],
  ["name", "Group", "group_id", (one) => one.group_id && h("a", { href: groupLink(one), title: `Compare the rollouts of ${one.group_id}` }, shortGroup(one))],
  ["said", "Prompt and last reply", null, (one) => [muted(clipped(one.prompt)), clipped(one.reply)]],
  ["figure", "Step", "step", (one) => count(one.step)],
  ["state", "Status", "status", (one) => [status(one.status), muted(clipped([one.split !== "train" && one.split, one.cause].filter(Boolean).join(" · ")))]],
  ["figure.wide", "Reward", "reward", (one) => h("b", { title: one.reward }, reward(one.reward))],
  ["figure", "Turns", "turns", (one) => count(one.turns)],
  ["figure", "Rows", "rows", (one) => h("span", { title: one.forks }, count(one.rows))],
  ["figure.wide", "Sampled", "sampled_tokens", (one) => count(one.sampled_tokens)],
  ["figure.wide", "Tokens", "total_tokens", (one) => count(one.total_tokens)],
  ["figure.time", "Time", "time", (one) => muted(time(one.time))],
];

/** An input that sets a parameter once typing pauses, without an entry in the history for each letter. */
function field(name, attributes) {
  let timer;
  // What the address last said. If it then says something else, that was not by typing.
  let applied = null;
  function apply() {
    if (!input.isConnected || !input.validity.valid) return;
    applied = input.value;
    location.replace(changed({ [name]: applied, page: null }));
  }
  const input = h("input", { ...attributes, oninput: () => {
    clearTimeout(timer);
    timer = setTimeout(apply, TYPING_MS);
  } });
  input.show = (parameters) => {
    const wanted = parameters[name] ?? "";
    if (wanted === applied) return;
    clearTimeout(timer);
    input.value = applied = wanted;
  };
  return input;
}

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
    h("a.tag", { href: changed({ [name]: null, page: null }), title: "Remove this filter" }, `${label} ${parameters[name]} ×`));
}

function nothingFound({ q, deep }, { searched }) {
  if (searched !== null) return empty("Searching…");
  const deeper = h("a", { href: changed({ deep: true }) }, "Search messages and metadata too");
  return empty("No session matches", q && !deep ? deeper : "Loosen a filter, or clear them all.");
}

function table(sessions, { sort = "time", order = "descending" }) {
  const columns = COLUMNS.filter(([kind]) => kind !== "said" || "prompt" in sessions[0]);
  const heading = ([kind, name, key]) => {
    const on = key === sort;
    const href = changed({ sort: key, order: on && order === "descending" ? "ascending" : null, page: null });
    return h(`th.${kind}`, { "aria-sort": on && order }, key ? h("a", { href, "aria-label": `Sort by ${name}` }, name) : name);
  };
  const line = (one) => {
    const onclick = (event) => event.target.closest("a") || getSelection().toString() || go(sessionLink(one.session_id));
    return h("tr", { onclick }, columns.map(([kind, , , cell]) => h(`td.${kind}`, cell(one))));
  };
  return h("div.card.flush", h("table", h("thead", h("tr", columns.map(heading))), h("tbody", sessions.map(line))));
}
