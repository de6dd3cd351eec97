// Draws a session's tree. Each row hangs from the earlier row that it is most like, and says why it forked.

import { h } from "./dom.js";
import { count, plural, reward as asReward } from "./format.js";
import { sessionLink } from "./links.js";
import { sum } from "./rewards.js";
import { tag } from "./widgets.js";

const REASONS = {
  resample: "An earlier request was repeated, or asked for several choices.",
  edited_reply: "The agent sent a reply back with changes.",
  edited_history: "The agent changed a system, user or tool message.",
  new_conversation: "It shares no start with the others: a sub-agent, a side call, or a summary.",
  tools_changed: "The agent changed its tools.",
  template_arguments_changed: "The agent changed the template's arguments.",
  template_rewrote_history: "The template renders the history differently from what was sampled.",
  label_changed: "The conversation went on under another label.",
};

/** Draw the tree. `selected` is a row's number, and `view` the tab that the links keep. */
export function tree(id, branches, selected, view) {
  const parent = ({ why }) => (why && why.reason !== "new_conversation" ? why.other_row : null);
  const children = Map.groupBy(branches, parent);
  const list = (row) => children.has(row) && h("ul", children.get(row).map((child) =>
    h("li", branch(id, child, child.row === selected, view), list(child.row))));
  return h("nav.tree", { "aria-label": "Branches" }, list(null));
}

function branch(id, { row, label, reward, parts, tokens, trained, turns, why }, selected, view) {
  const turnMark = (turn, index) => h("a.turn", {
    href: sessionLink(id, { row, view: "tokens", token: turn.start }),
    title: `Turn ${index + 1}: ${plural(turn.end - turn.start, "token")}, ${turn.finish_reason}, ${turn.trained ? "" : "not "}trained in this row`,
    "data-trained": turn.trained,
    tabindex: -1,
  });
  return h("div.branch", { "aria-current": selected && "true" },
    h("div.line",
      h("a.title", { href: sessionLink(id, { row, view }), "data-item": true }, `Row ${row}`),
      tag(label),
      h("span.end.muted", "reward ", h("b", asReward(reward))),
    ),
    sum(parts) && h("div.sum.muted", sum(parts)),
    h("div.turns", turns.map(turnMark)),
    h("div.muted", `${count(trained)} of ${plural(tokens, "token")} trained`),
    why && h("div.why",
      h("div", h("b.mono", why.reason), " ", REASONS[why.reason]),
      h("a", { href: sessionLink(id, { row, view: "tokens", token: Math.min(why.token, tokens - 1) }) },
        `Parts from row ${why.other_row} at token ${count(why.token)}`),
      why.before !== why.after && h("div.diff.mono", h("del", why.before || "(nothing)"), h("ins", why.after || "(nothing)")),
    ),
  );
}
