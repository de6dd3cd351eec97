// Lets an admin give, correct and take back a reply's rating, through the gateway's own route.

import { get, postReward } from "./api.js";
import { fill, h } from "./dom.js";
import { reward } from "./format.js";

const OFFERED = [1, 0, -1];

let takesRatings;

/** Resolves to whether the server is a gateway. `rolltap view` only reads. */
export async function canRate(signal) {
  takesRatings ??= (await get("server", {}, signal)).takes_ratings;
  return takesRatings;
}

/** Make the controls for a turn's rating, or say how to rate it where they cannot work. */
export function ratingControls(turn) {
  if (!turn.reply_id) return h("footer.rate.muted", "This reply was stored without an ID, so only its whole session can be rewarded.");
  return takesRatings ? buttons(turn) : instructions(turn);
}

const bodyOf = ({ choice }, value) => (choice === null ? { reward: value } : { reward: value, choice });

function buttons(turn) {
  const problem = h("span.bad", { role: "alert" });
  // Each waits for the one before, so that the last click is the one that stands.
  let sent = Promise.resolve();
  function rate(value) {
    sent = sent.then(() => postReward(turn.reply_id, bodyOf(turn, value))).then(
      () => fill(problem),
      (error) => fill(problem, `Not rated. ${error.message}`),
    );
  }
  const name = `reply ${turn.number}`;
  const other = h("input", {
    type: "number", step: "any", required: true, placeholder: "Other", title: "Type a rating, and press Enter", "aria-label": `Another rating for ${name}`,
    value: OFFERED.includes(turn.rating) ? null : turn.rating,
    onkeydown: (event) => event.key === "Enter" && other.reportValidity() && rate(other.valueAsNumber),
  });
  return h("footer.rate",
    h("span.muted", "Rate"),
    OFFERED.map((value) => h("button", { "aria-label": `Rate ${name} as ${value}`, "aria-pressed": String(value === turn.rating), onclick: () => rate(value) }, reward(value))),
    other,
    turn.rating !== null && h("button.quiet", { "aria-label": `Take back the rating of ${name}`, onclick: () => rate(null) }, "Take back"),
    problem,
  );
}

function instructions(turn) {
  const command = `curl GATEWAY_URL/sessions/${turn.reply_id}/reward -H "Authorization: Bearer $ADMIN_KEY" -d '${JSON.stringify(bodyOf(turn, 1))}'`;
  return h("details.how",
    h("summary.muted", "How to rate"),
    h("p", "This viewer only reads. Open ", h("code", "/ui"), " on a gateway that has this store, or post the rating to it. ", h("code", "null"), " takes a rating back."),
    h("div.call.mono.text", command),
  );
}
