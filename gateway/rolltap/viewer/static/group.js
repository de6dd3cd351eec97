// A group's rollouts side by side, best first. What they all start with is shown once.

import { watch } from "./api.js";
import { conversation } from "./conversation.js";
import { fill, h, keeper } from "./dom.js";
import { count, number, plural, reward, signed } from "./format.js";
import { link, sessionLink } from "./links.js";
import { empty, pager, pairs, status } from "./widgets.js";

const CONTEXT = 20;
const EXCERPT = 80;

export function groupPage(root) {
  const keep = keeper();
  return (parameters, signal) => watch("group", parameters, signal, (data) => {
    const [first] = data.rollouts;
    const shared = sharedStart(data.rollouts.map((one) => one.messages));
    const start = first.messages.slice(0, shared);
    const { scrollLeft = 0, scrollTop = 0 } = root.querySelector(".rollouts") ?? {};
    fill(root,
      h("div.toolbar",
        h("a.muted", { href: link("sessions") }, "Sessions /"),
        h("h1", "Group ", h("span.mono", first.group_id)),
        h("div.end", pager(data)),
      ),
      h("div.card.facts", pairs([
        ["Rollouts", `${count(data.total)}, ${count(data.scored)} scored`],
        ["Mean reward", number(data.mean_reward)],
        ["Task", first.task_id],
        ["Run", first.run_id],
        ["Split", first.split],
        ["Step", first.step],
      ])),
      data.uniform && h("p.notice", "No signal: every scored rollout has the same reward, so none is preferred."),
      shared > 0 && keep(null, start, () => h("details.card", { open: shared <= 4 },
        h("summary", `They all start with ${plural(shared, "message")}`),
        conversation(start, keeper()),
      )),
      h("div.rollouts", data.rollouts.map((one) => rollout(one, first, shared, keep(one.session_id, null, keeper)))),
    );
    root.querySelector(".rollouts").scrollTo(scrollLeft, scrollTop);
  });
}

/** How many messages before the first reply are the same in every conversation that has any. */
function sharedStart(all) {
  const [first, ...others] = all.filter((messages, index) => !index || messages.length);
  const same = (message, index) => others.every((other) => JSON.stringify(other[index]) === JSON.stringify(message));
  return Math.max(0, first.findIndex((message, index) => message.role === "assistant" || !same(message, index)));
}

/** A message as it is compared: call IDs are random. */
const said = ({ reasoning_content = "", content, tool_calls = [] }) =>
  [reasoning_content, typeof content === "string" ? content : JSON.stringify(content), ...tool_calls.map(({ function: call }) => `${call.name}(${call.arguments})`)]
    .filter(Boolean).join(" ");

/** The first message in which a conversation differs from another, and the text of each from there. */
function parting(messages, others) {
  const index = messages.findIndex((message, at) => !others[at] || said(message) !== said(others[at]));
  if (index < 0) return null;
  const [ours, theirs] = [messages, others].map((all) => (all[index] ? [...said(all[index])] : []));
  let same = 0;
  while (same < ours.length && ours[same] === theirs[same]) same++;
  const start = Math.max(0, same - CONTEXT);
  const excerpt = (characters) => (start ? "…" : "") + characters.slice(start, start + EXCERPT).join("") || "(nothing)";
  return { index, ours: excerpt(ours), theirs: excerpt(theirs) };
}

function rollout(one, first, shared, keep) {
  const parts = one !== first && parting(one.messages, first.messages);
  const note = (index) => parts && index + shared === parts.index && h("div.diff.mono", { title: "Where it parts from the first card" },
    h("del", parts.theirs), h("ins", parts.ours));
  const side = one.above_mean > 1e-9 ? "good" : one.above_mean < -1e-9 ? "bad" : null;
  const sizes = [plural(one.turns, "turn"), `${count(one.sampled_tokens)} sampled`, one.rows > 1 && `first of ${one.rows} rows`, one.cause];
  return h("section.card.rollout", { "data-side": side },
    h("header",
      h("b.reward", reward(one.reward)),
      side && h(`span.${side}`, { title: "Its reward less the group's mean" }, signed(one.above_mean)),
      h("span.end", one.attempt !== null && h("span.muted", `attempt ${one.attempt} `), status(one.status)),
    ),
    h("a.mono.clip", { href: sessionLink(one.session_id), "data-item": true }, one.session_id),
    h("div.muted", sizes.filter(Boolean).join(" · ")),
    one.messages.length ? conversation(one.messages.slice(shared), keep, note) : empty("No call was recorded"),
  );
}
