// Draws the first page, which shows whether reward is moving and where to look. Every figure links to its sessions.

import { watch } from "./api.js";
import { histogram, legend, lineChart, ranking } from "./charts.js";
import { fill, h } from "./dom.js";
import { compact, count, number, percent, plural, reward, time } from "./format.js";
import { changed, link } from "./links.js";
import { card, empty, emptyStore, picker, status, tabs } from "./widgets.js";

const AXES = { step: "Step", version: "Policy version", time: "Time" };

export function overviewPage(root) {
  const pickers = { run_id: picker("run_id", "All runs"), split: picker("split", "All splits") };
  const axes = h("div.end");
  const body = h("div.stack");
  fill(root, h("div.toolbar", h("h1", "Overview"), Object.values(pickers), axes), body);

  return (parameters, signal) => watch("overview", parameters, signal, (data, store) => {
    for (const [name, select] of Object.entries(pickers)) select.show(data.choices[name], parameters);
    fill(axes, tabs("Horizontal axis", Object.entries(AXES).map(([axis, name]) => [name, changed({ axis }), axis === data.axis])));
    const sessions = (filters) => link("sessions", { run_id: parameters.run_id, split: parameters.split, ...filters });
    if (!store.sessions) fill(body, emptyStore(store));
    else if (!data.sessions) fill(body, empty("No sessions in this run and split", h("a", { href: link("") }, "Show them all")));
    else fill(body, figures(data, sessions), curves(data, sessions), breakdowns(data, sessions), metrics(data));
  });
}

function figures(data, sessions) {
  const figure = (name, value, note, filters) => h("a.card.figure", { href: sessions(filters) }, h("span.muted", name), h("b", value), h("span.muted", note));
  const byTask = number(data.mean_by_task) === number(data.mean_reward) ? "" : `; ${number(data.mean_by_task)} by task`;
  return h("div.figures",
    figure("Sessions", count(data.sessions), `${count(data.open)} open`, {}),
    figure("Mean reward", number(data.mean_reward), `of ${count(data.scored)} scored${byTask}`, { status: "scored", sort: "reward" }),
    data.rated > 0 && figure("Mean rating", number(data.mean_rating), `of ${count(data.rated)} rated, with ${plural(data.rated_replies, "rating")}`, { status: "rated", sort: "rating" }),
    figure("Groups with no signal", percent(data.uniform_groups / data.groups), `${count(data.uniform_groups)} of ${count(data.groups)}`, { signal: "none", sort: "group_id" }),
    figure("Not completed", percent(data.troubled / (data.sessions - data.open)), plural(data.troubled, "session"), { status: "not completed", sort: "status" }),
    figure("Rows a rollout", number(data.mean_rows), "1 is the cheapest to train", { status: "finished", sort: "rows" }),
    figure("Sampled tokens", compact(data.sampled_tokens), `${number(data.sampled_tokens / data.sessions)} a session`, { sort: "sampled_tokens" }),
  );
}

function curves(data, sessions) {
  const labels = { step: count, version: (index) => data.versions[index], time };
  const axis = { name: AXES[data.axis], label: labels[data.axis] };
  const filterAt = { step: (step) => ({ step }), version: (index) => ({ version: data.versions[index] }) }[data.axis];
  const severalRuns = new Set(data.reward.map((curve) => curve.run_id)).size > 1;
  const only = (curve) => curve && { run_id: curve.run_id, no_run: (severalRuns && curve.run_id === null) || null, split: curve.split };
  const opener = (filters) => filterAt && ((x, curve) => sessions({ ...only(curve), ...filterAt(x), ...filters }));
  const name = (curve) => (severalRuns ? `${curve.run_id ?? "no run"} · ${curve.split}` : curve.split);
  const names = data.reward.map(name);
  // Several runs each have a colour, which their splits and their metrics share.
  const look = (curve) => (severalRuns ? { colour: runColour(data, curve.run_id), dashed: curve.split !== "train" } : { colour: names.indexOf(name(curve)) });
  const dress = (curve) => ({ ...curve, name: name(curve), ...look(curve) });
  const [rewards, ratings, uniform] = [data.reward, data.rating, data.uniform].map((series) => series.map(dress));

  const noReward = data.scored
    ? empty(`No scored session has a ${axis.name.toLowerCase()}`, "Choose another axis above.")
    : empty("No rewards yet", "Finish a session with ", h("code", 'POST /sessions/ID/finish {"reward": 1}'), ".");
  const noGroups = empty("No groups to show", "A group is two or more scored rollouts with one ", h("code", "group_id"), ".");
  return h("div.columns.wide-first",
    card("Mean reward", [h("span", data.metrics.some(({ name }) => name === "drawn_reward") ? "of the tasks drawn, which lean to the mixed ones" : "tasks weigh alike", data.runs_left_out > 0 && `; ${plural(data.runs_left_out, "older run")} left out`), legend(rewards)],
      rewards.length ? lineChart("Mean reward", rewards, axis, { noun: "scored", open: opener({ status: "scored" }) }) : noReward),
    ratings.length > 0 && card("Mean rating", "conversations weigh alike",
      lineChart("Mean rating", ratings, axis, { noun: "rated", open: opener({ status: "rated" }) })),
    (uniform.length > 0 || !ratings.length) && card("Groups with no signal", "all their rewards are equal",
      uniform.length ? lineChart("Groups with no signal", uniform, axis, { format: percent, range: [0, 1], noun: "groups", open: opener({ signal: "none", sort: "group_id" }) }) : noGroups),
  );
}

function breakdowns(data, sessions) {
  const finished = data.sessions - data.open;
  const bars = data.distribution.map(({ edge, low, high, count }) => ({
    label: low === high ? reward(edge) : number(edge),
    title: low === high ? `Reward ${reward(low)}` : `Rewards from ${reward(low)} to ${reward(high)}`,
    count,
    href: sessions({ status: "scored", min_reward: low, max_reward: high }),
  }));
  const failures = data.failures.map(([name, cause, count]) => ({
    label: [status(name), " ", cause ?? h("span.muted", "no cause given")],
    title: cause,
    count,
    href: sessions({ status: name, cause, no_cause: cause === null || null }),
  }));
  const unlisted = data.troubled - failures.reduce((sum, failure) => sum + failure.count, 0);
  const rows = data.rows.map(({ rows, or_more, count }) => ({
    label: plural(rows, "row") + (or_more ? " or more" : ""), count, href: sessions({ status: "finished", [or_more ? "min_rows" : "rows"]: rows }),
  }));
  const forks = data.forks.map(([fork, count]) => ({ label: fork, count, href: sessions({ status: "finished", fork }) }));
  return h("div.columns",
    card("Reward distribution", null, bars.length ? histogram(bars) : empty("No rewards yet")),
    card("Failures by cause", unlisted > 0 && `and ${count(unlisted)} with rarer causes`,
      failures.length ? ranking(failures, finished) : empty("None", "No session has failed, or was truncated, excluded or left to expire.")),
    card("Rows for each rollout", null, finished ? ranking(rows, finished) : empty("No session has finished yet"),
      forks.length > 0 && [h("h3", "Rollouts that forked, by reason"), ranking(forks, finished)]),
  );
}

const runColour = (data, run) => (data.runs.includes(run) ? data.runs.indexOf(run) : data.runs.length);

function metrics(data) {
  const all = data.metrics;
  if (!all.length) return null;
  const runs = [...new Set(all.flatMap((metric) => metric.series.map((curve) => curve.run_id)))];
  const dress = (curve) => ({ ...curve, name: curve.run_id, colour: runColour(data, curve.run_id) });
  const latest = (curve) => number(curve.points.at(-1)[1]);
  const latestOfEach = (series) => legend(series.map((curve) => ({ ...dress(curve), name: `${curve.run_id}: ${latest(curve)}` })));
  return [
    h("div.toolbar", h("h2", "Training metrics"), h("span.muted", legend(runs.map((run_id) => dress({ run_id }))))),
    h("div.small-charts", all.map(({ name, series }) =>
      card(name, runs.length === 1 && latest(series[0]),
        lineChart(name, series.map(dress), { name: "Step", label: count }),
        runs.length > 1 && h("span.muted", latestOfEach(series))))),
  ];
}
