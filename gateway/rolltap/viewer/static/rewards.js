// Shows what a reward is made of: the outcome's part, the turns' rewards and ratings, a reason and metrics.

import { h } from "./dom.js";
import { parseJson, reward } from "./format.js";

const isObject = (value) => Boolean(value) && Object.getPrototypeOf(value) === Object.prototype;

/** Show a turn's own reward and its rating. */
export const earnings = (turn) => ["reward", "rating"].map((name) =>
  typeof turn[name] === "number" && h("b.earned", `${name} ${reward(turn[name])}`));

/** Spell out a sum of `{outcome, turns, ratings}`, unless the outcome is all of it. */
export function sum(parts) {
  const terms = Object.entries(parts).filter(([, value]) => value !== null);
  return terms.some(([name]) => name !== "outcome") && terms.map(([name, value]) => `${name} ${reward(value)}`).join(" + ");
}

/** Return the pairs that add up to a session's reward. `address(row)` makes each of its turns' values a link. */
export function terms({ outcome, turns, ratings }, address) {
  const term = ({ value, row }, index) => [index > 0 && ", ", address ? h("a", { href: address(row) }, reward(value)) : reward(value)];
  const list = (given) => (given.length ? given.map(term) : null);
  return [["Outcome", reward(outcome)], ["Turns", list(turns)], ["Ratings", list(ratings)]];
}

/** Split a row's metadata into the reward's `reason`, its `metrics` and the `rest`. The last two are JSON. */
export function splitMetadata(text) {
  const rest = parseJson(text);
  const reason = typeof rest.reward_reason === "string" ? rest.reward_reason : null;
  const metrics = isObject(rest.metrics) ? JSON.stringify(rest.metrics) : null;
  if (reason !== null) delete rest.reward_reason;
  if (metrics !== null) delete rest.metrics;
  return { reason, metrics, rest: Object.keys(rest).length ? JSON.stringify(rest) : null };
}
