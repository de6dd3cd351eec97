// Shows a group's rollouts side by side, best first. The messages that they all start with are shown once.

import { watch } from "./api.js";
import { conversation } from "./conversation.js";
import { fill, h, keeper } from "./dom.js";
import { count, number, plural, reward, signed } from "./format.js";
import { sessionLink, taskLink } from "./links.js";
import { earnings, splitMetadata, terms } from "./rewards.js";
import { breadcrumb, empty, facts, jsonView, longText, pager, pairs, status } from "./widgets.js";

const CONTEXT = 20;
const EXCERPT = 80;

export function groupPage(root) {
  const keep = keeper();
  return (parameters, signal) => watch("group", parameters, signal, (data) => {
    const [first] = data.rollouts;
    const shared = sharedStart(data.rollouts.map((member) => member.messages));
    const { scrollLeft = 0, scrollTop = 0 } = root.querySelector(".rollouts") ?? {};
    fill(root,
      h("div.toolbar",
        breadcrumb(),
        h("h1", "Group ", h("span.mono", first.group_id)),
        h("div.end", pager(data)),
      ),
      facts([
        ["Rollouts", `${count(data.total)}, ${count(data.scored)} scored`],
        ["Mean reward", number(data.mean_reward)],
        ["Task", first.task_id && first.run_id ? h("a", { href: taskLink(first) }, first.task_id) : first.task_id],
        ["Run", first.run_id],
        ["Split", first.split],
        ["Step", first.step],
      ]),
      data.uniform && h("p.notice", "No signal: every scored rollout has the same reward, so none is preferred."),
      sharedCard(first.messages.slice(0, shared), keep),
      h("div.rollouts", data.rollouts.map((member) => rolloutCard(member, first, shared, keep(member.session_id, null, keeper)))),
    );
    root.querySelector(".rollouts").scrollTo(scrollLeft, scrollTop);
  }, () => fill(root, breadcrumb()));
}

export function sharedCard(start, keep) {
  return start.length > 0 && keep(null, start, () => h("details.card", { open: start.length <= 4 },
    h("summary", `They all start with ${plural(start.length, "message")}`),
    conversation(start, keeper()),
  ));
}

/** Count the messages before the first reply that are the same in every conversation that has any. */
export function sharedStart(all) {
  const [first, ...others] = all.filter((messages, index) => !index || messages.length);
  const same = (message, index) => others.every((other) => JSON.stringify(other[index]) === JSON.stringify(message));
  return Math.max(0, first.findIndex((message, index) => message.role === "assistant" || !same(message, index)));
}

/** Return a message as text to compare, without its call IDs, which are random. */
const comparable = ({ reasoning_content = "", content, tool_calls = [] }) =>
  [reasoning_content, typeof content === "string" ? content : JSON.stringify(content), ...tool_calls.map(({ function: call }) => `${call.name}(${call.arguments})`)]
    .filter(Boolean).join(" ");

/** Return the first message in which a conversation differs from another, and the text of each from there. */
function parting(messages, others) {
  const index = messages.findIndex((message, position) => !others[position] || comparable(message) !== comparable(others[position]));
  if (index < 0) return null;
  const [ours, theirs] = [messages, others].map((all) => (all[index] ? [...comparable(all[index])] : []));
  let same = 0;
  while (same < ours.length && ours[same] === theirs[same]) same++;
  const start = Math.max(0, same - CONTEXT);
  const excerpt = (characters) => (start ? "…" : "") + characters.slice(start, start + EXCERPT).join("") || "(nothing)";
  return { index, ours: excerpt(ours), theirs: excerpt(theirs) };
}

export function rolloutCard(member, first, shared, keep) {
  const parts = member !== first && parting(member.messages, first.messages);
  const note = (index) => [
    earnings(member.replies.find((turn) => turn.message === index + shared) ?? {}),
    parts && index + shared === parts.index && h("div.diff.mono", { title: "Where it parts from the first card" },
      h("del", parts.theirs), h("ins", parts.ours)),
  ];
  const side = member.above_mean > 1e-9 ? "good" : member.above_mean < -1e-9 ? "bad" : null;
  const sizes = [plural(member.turns, "turn"), `${count(member.sampled_tokens)} sampled`, member.rows > 1 && `latest of ${member.rows} rows`, member.cause];
  return h("section.card.rollout", { "data-side": side },
    h("header",
      h("b.reward", reward(member.reward)),
      side && h(`span.${side}`, { title: "Its reward less the group's mean" }, signed(member.above_mean)),
      h("span.end", member.attempt !== null && h("span.muted", `attempt ${member.attempt} `), status(member.status)),
    ),
    h("a.mono.clip", { href: sessionLink(member.session_id), "data-item": true }, member.session_id),
    h("div.muted", sizes.filter(Boolean).join(" · ")),
    keep("scoring", [member.parts, member.metadata], () => scoring(member)),
    member.messages.length ? conversation(member.messages.slice(shared), keep, note) : empty("No call was recorded"),
  );
}

function scoring({ parts, metadata }) {
  const { reason, metrics } = splitMetadata(metadata);
  const isSum = parts.turns.length + parts.ratings.length > 0;
  return h("div.scoring", isSum && pairs(terms(parts)), reason && longText(reason), metrics && jsonView(metrics));
}
