// Shows a run's tasks: how many of each set are always, sometimes and never solved, and a list of them.

import { watch } from "./api.js";
import { fill, h } from "./dom.js";
import { count, number, plural, signed } from "./format.js";
import { changed, link, taskLink } from "./links.js";
import { card, empty, emptyStore, field, listTable, pager, picker } from "./widgets.js";

const KINDS = { always: "Always solved", mixed: "Mixed", never: "Never solved", unscored: "Not scored" };

const kindOf = (kind) => h("span.kind", { "data-kind": kind }, KINDS[kind]);
const change = (value) => h(value > 0 ? "span.good" : value < 0 ? "span.bad" : "span", signed(value));

export function tasksPage(root) {
  const pickers = {
    run_id: picker("run_id", "Latest run"),
    split: picker("split", "All splits"),
    set: picker("set", "All sets"),
    kind: picker("kind", "Solved or not"),
  };
  const threshold = field("pass_reward", { type: "number", step: "any" });
  const body = h("div.stack");
  fill(root, h("div.toolbar", h("h1", "Tasks"), Object.values(pickers), h("label", "Solved from reward", threshold)), body);

  return (parameters, signal) => {
    threshold.show(parameters);
    return watch("tasks", parameters, signal, (data, store) => {
      for (const [name, select] of Object.entries(pickers)) select.show(data.choices[name] ?? Object.entries(KINDS), parameters);
      pickers.set.hidden = !data.choices.set.length && !parameters.set;
      threshold.placeholder = data.pass_reward;
      if (!store.sessions) return fill(body, emptyStore(store));
      if (!data.sets.length) return fill(body, empty("No tasks", "A run of ", h("code", "rolltap eval"), " or ", h("code", "rolltap train"), " has them."));
      fill(body,
        card(data.run_id, data.has_steps && "over all its steps, among the tasks drawn so far", counts(data)),
        h("div.toolbar", h("h2", plural(data.total, "task")), h("div.end", pager(data))),
        data.total ? table(data, parameters) : empty("No task matches", h("a", { href: link("tasks", { run_id: data.run_id }) }, "Show them all")),
      );
    });
  };
}

function counts({ sets, run_id }) {
  const kinds = Object.keys(KINDS).filter((kind) => kind !== "unscored" || sets.some((line) => line.unscored));
  const line = (counted) => {
    const only = (kind) => changed({ run_id, split: counted.split, set: counted.set, kind, page: null });
    return h("tr",
      h("th", { scope: "row" }, h("a", { href: only(null) }, [counted.set, counted.split].filter(Boolean).join(" · "))),
      kinds.map((kind) => h("td", counted[kind] ? h("a", { href: only(kind) }, count(counted[kind])) : "0")),
      h("td.shares", { "aria-hidden": "true" }, h("div", kinds.map((kind) => h("i", { "data-kind": kind, style: { "flex-grow": counted[kind] } })))),
    );
  };
  return h("div.evidence", h("table.kinds",
    h("thead", h("tr", h("th", "Tasks"), kinds.map((kind) => h("th", kindOf(kind))), h("td.shares"))),
    h("tbody", sets.map(line)),
  ));
}

function table({ tasks, run_id, has_steps, choices }, { sort = "reward", order = "descending" }) {
  const address = (task) => taskLink({ run_id, ...task });
  const columns = [
    ["id", "Task", "task_id", (task) => h("a.mono", { href: address(task), title: task.task_id, "data-item": true }, task.task_id)],
    choices.split.length > 1 && ["name", "Split", null, (task) => task.split],
    ["state", "Result", null, (task) => kindOf(task.kind)],
    ["figure.rating", "Solved", "solved", (task) => [count(task.solved), h("span.muted", ` of ${count(task.scored)}`)]],
    ["figure.wide", "Reward", "reward", (task) => h("b", number(task.reward))],
    has_steps && ["figure.wide", "First", "first", (task) => number(task.first)],
    has_steps && ["figure.wide", "Last", "last", (task) => number(task.last)],
    has_steps && ["figure.wide", "Change", "change", (task) => change(task.change)],
    ["asked", "Prompt", null, (task) => h("div.clip.muted", { title: task.prompt }, task.prompt)],
  ];
  return listTable(columns.filter(Boolean), tasks, { sort, order }, address);
}
