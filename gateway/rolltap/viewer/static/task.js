// Shows one task of a run: its reward by step, and an early and a late answer side by side.

import { watch } from "./api.js";
import { lineChart } from "./charts.js";
import { fill, h, keeper } from "./dom.js";
import { count, number } from "./format.js";
import { rolloutCard, sharedCard, sharedStart } from "./group.js";
import { changed, groupLink, link } from "./links.js";
import { card, facts, pager, picker } from "./widgets.js";

export function taskPage(root) {
  const keep = keeper();
  const pickers = [picker("early", "First step"), picker("late", "Last step")];
  return (parameters, signal) => {
    const { run_id, split, task_id } = parameters;
    const back = () => h("a.muted", { href: link("tasks", { run_id }) }, "Tasks /");
    return watch("task", parameters, signal, (data) => {
      const hasSteps = data.steps.length > 1;
      const rollouts = data.sides.map((side) => side.rollout);
      const shared = sharedStart(rollouts.map((rollout) => rollout.messages));
      const titles = hasSteps ? ["Early", "Late"] : rollouts.length > 1 ? ["Lowest reward", "Highest reward"] : ["Its only rollout"];
      for (const select of pickers) select.show(data.steps.map((step) => [String(step), `Step ${count(step)}`]), parameters);
      const side = ({ rollout, mean_reward }, index) => h("div.stack", { role: "group", "aria-label": titles[index] },
        h("div.toolbar",
          h("h2", titles[index]),
          hasSteps && [pickers[index], h("span.muted", `step ${count(rollout.step)}, mean ${number(mean_reward)}`)],
          rollout.group_id && h("a.end", { href: groupLink(rollout) }, "Its group"),
        ),
        rolloutCard(rollout, rollouts[0], shared, keep(`${index} ${rollout.session_id}`, null, keeper)),
      );
      const curve = [{ name: "Mean reward", colour: 0, points: data.curve }];
      fill(root,
        h("div.toolbar", back(), h("h1", "Task ", h("span.mono", task_id)), h("div.end", pager(data))),
        facts([
          ["Scored rollouts", h("a", { href: link("sessions", { run_id, split, task_id, status: "scored" }) }, count(data.scored))],
          ["Mean reward", number(data.mean_reward)],
          ["Run", run_id],
          ["Split", rollouts[0].split],
        ]),
        data.curve.length > 1 && h("div.small-charts.alone", card("Mean reward by step", "a point opens as the late side",
          lineChart("Mean reward", curve, { name: "Step", label: count }, { noun: "scored", open: (late) => changed({ late, page: null }) }))),
        sharedCard(rollouts[0].messages.slice(0, shared), keep),
        h("div.sides", data.sides.map(side)),
      );
    }, () => fill(root, back()));
  };
}
