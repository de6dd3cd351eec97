// Shows one session: its facts and its tree beside one row, as a conversation or as tokens.

import { get, watch } from "./api.js";
import { conversation } from "./conversation.js";
import { fill, h, keeper } from "./dom.js";
import { count, duration, parseJson, plural, reward, time } from "./format.js";
import { groupLink, link, sessionLink } from "./links.js";
import { canRate, ratingControls } from "./rating.js";
import { earnings, splitMetadata, terms } from "./rewards.js";
import { tokenView } from "./tokens.js";
import { tree } from "./tree.js";
import { breadcrumb, card, empty, facts, jsonView, longText, pairs, status, stepLink, tabs } from "./widgets.js";

export function sessionPage(root) {
  const [head, side, switcher, body] = [h("div.stack"), h("aside.stack"), h("div.toolbar"), h("div")];
  fill(root, head, h("div.session", h("div.stack", switcher, body), side));
  const keep = keeper();

  return ({ id, row: rowName, view }, signal) => {
    const address = (wanted) => sessionLink(id, { row: rowName, view: wanted });
    let drawn = null;
    document.title = `${id} · Rolltap`;
    function clear() {
      drawn = null;
      fill(head, breadcrumb());
      for (const part of [side, switcher, body]) fill(part);
    }
    return watch("session", { id }, signal, async (data) => {
      const index = Number(rowName ?? data.latest_row);
      const { reason, metrics, rest } = splitMetadata(data.metadata);
      const open = data.session.status === "open";
      fill(head, heading(data, view), about(data));
      fill(side,
        rewardCard(data, view),
        reason !== null && keep("reason", reason, () => card("Reason for the reward", null, longText(reason))),
        metrics && keep("metrics", metrics, () => card("Metrics", null, jsonView(metrics))),
        data.session.rows > 0 && card("Tree", plural(data.session.rows, "row"), tree(id, data.branches, index, view)),
        rest && keep("metadata", rest, () => card("Metadata", null, jsonView(rest))),
      );
      fill(switcher, tabs("View", [
        ["Conversation", address(null), view !== "tokens", "c"],
        ["Tokens", address("tokens"), view === "tokens", "t"],
      ]));

      // A row is drawn again only if it has grown, or a turn has a new reward or rating.
      const turns = JSON.stringify([index, data.branches[index]?.turns, data.parts.turns, data.parts.ratings]);
      if (!data.session.rows) {
        fill(body, empty("No tokens", open ? "This session has had no reply yet." : "This session ended before any reply."));
      } else if (turns !== drawn) {
        const [row] = await Promise.all([get("row", { id, row: rowName ?? index }, signal), canRate(signal)]);
        if (view === "tokens" && !row.token_ids.length) fill(body, empty("No tokens", "This conversation was with a provider."));
        else if (view === "tokens") await tokenView(body, row, { signal, jump: drawn === null });
        else fill(body, messages(id, row, keep));
        drawn = turns;
      }
    }, clear);
  };
}

function heading({ session, previous, next }, view) {
  return h("div.toolbar",
    breadcrumb(),
    h("h1.mono", session.session_id),
    status(session.status),
    session.cause && h("span.muted", session.cause),
    session.group_id && h("nav.pager.end", { "aria-label": "Its group" },
      stepLink("‹ Previous", previous && sessionLink(previous, { view }), "["),
      stepLink("Compare the group", groupLink(session), "g"),
      stepLink("Next ›", next && sessionLink(next, { view }), "]"),
    ),
  );
}

function about({ session, model }) {
  const filter = (name, more) => (session[name] === null ? null : h("a", { href: link("sessions", { ...more, [name]: session[name] }) }, session[name]));
  return facts([
    ["Reward", h("b", reward(session.reward))],
    ["Mean rating", session.ratings ? `${reward(session.rating)}, of ${count(session.ratings)}` : null],
    ["Task", filter("task_id")],
    ["Run", filter("run_id")],
    ["Split", session.split],
    ["Step", filter("step", { run_id: session.run_id })],
    ["Attempt", session.attempt],
    ["Turns", count(session.turns)],
    ["Sampled tokens", count(session.sampled_tokens)],
    [session.status === "open" ? "Opened" : "Finished", time(session.time)],
    ["Version", filter("version")],
    ["Model", model],
  ]);
}

function rewardCard({ session, parts }, view) {
  const address = (row) => sessionLink(session.session_id, { row, view });
  return session.reward !== null && card("Reward", null, pairs([...terms(parts, address), ["Sum", h("b", reward(session.reward))]]));
}

function messages(id, row, keep) {
  // In the first release's rows, where the agent has put in replies of its own, only the last is known to be a turn.
  const replies = row.messages.flatMap((message, index) => (message.role === "assistant" ? [index] : []));
  const certain = replies.length === row.turns.length;
  function turnAt(index) {
    if ("message" in row.turns[0]) return row.replies.find((turn) => turn.message === index);
    return certain ? row.turns[replies.indexOf(index)] : index === replies.at(-1) && row.turns.at(-1);
  }
  const note = (index) => {
    const turn = turnAt(index);
    if (!turn) return null;
    if (!row.token_ids.length) return [earnings(turn), turn.finish_reason];
    const place = turn.row === row.row ? !turn.trained && "not trained here" : `in row ${turn.row}`;
    const sizes = [plural(turn.end - turn.start, "token"), turn.finish_reason, duration(turn.seconds), place];
    return [earnings(turn), h("a", { href: sessionLink(id, { row: turn.row, view: "tokens", token: turn.start }) }, sizes.filter(Boolean).join(" · "))];
  };
  const footer = (index) => {
    const turn = turnAt(index);
    return turn && keep(`rating ${index}`, [turn.number, turn.rating], () => ratingControls(turn));
  };
  const tools = parseJson(row.tools);
  return h("div.stack",
    tools.length > 0 && keep("tools", row.tools, () => h("details.card",
      h("summary", `${plural(tools.length, "tool")}: `, h("span.mono.muted", tools.map((tool) => tool.function.name).join(", "))),
      tools.map((tool) => h("div.call", jsonView(JSON.stringify(tool.function)))),
    )),
    conversation(row.messages, keep, note, footer),
  );
}
