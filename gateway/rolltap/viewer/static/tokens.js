// Draws the token view: exactly what a trainer reads, with what is known of each token.

import { fill, h, hideTip, showTip, svg } from "./dom.js";
import { count, percent } from "./format.js";
import { changed, current } from "./links.js";
import { Passages, shade, versionsAt } from "./passages.js";
import { spell } from "./spelling.js";
import { pairs } from "./widgets.js";

const MAP_COLUMNS = 400;
// If the tokenizer takes longer than this to load, IDs are shown meanwhile.
const PATIENCE_MS = 1000;

/** Draw the token view. With `jump`, scroll to the token that the address names. */
export async function tokenView(root, row, { signal, jump }) {
  const length = row.token_ids.length;
  const trained = row.token_ids.map((_, position) => position).filter((position) => row.loss_mask[position]);
  let passages, spelled, leastLikely, lastJump;
  let selected = null;

  const inspector = h("div.inspector", { "aria-live": "polite" }, h("span.muted", "Point at a token, or click one to link to it. The arrow keys move on."));
  const marker = h("i.marker", { hidden: true });
  const holder = h("div", {
    tabindex: 0,
    role: "group",
    "aria-label": "Tokens",
    onpointerover: (event) => {
      const position = positionOf(event);
      if (position === null) hideTip();
      else showTip(event.target.getBoundingClientRect(), about(row, spelled, position));
    },
    onpointerleave: hideTip,
    onclick: (event) => positionOf(event) !== null && select(positionOf(event)),
  });

  function select(position, block = "nearest") {
    if (!passages || !(position >= 0 && position < length)) return;
    holder.querySelector(".selected")?.classList.remove("selected");
    selected = position;
    const token = passages.token(position);
    token.classList.add("selected");
    if (block) token.scrollIntoView({ block });
    // The blocks around it take their true heights only once they are in view.
    if (block === "center") requestAnimationFrame(() => requestAnimationFrame(() => token.scrollIntoView({ block })));
    fill(inspector, about(row, spelled, position));
    marker.hidden = false;
    marker.style.left = `${((position + 0.5) / length) * 100}%`;
    history.replaceState(null, "", changed({ row: row.row, token: position }));
  }

  function nextLeastLikely() {
    leastLikely ??= trained.toSorted((a, b) => (row.logprobs[a] ?? -1e9) - (row.logprobs[b] ?? -1e9));
    lastJump = leastLikely[lastJump === selected ? (leastLikely.indexOf(selected) + 1) % leastLikely.length : 0];
    return lastJump;
  }

  const button = (text, key, label, find, block) => h("button", { "data-key": key, title: label, onclick: () => select(find(), block) }, text);
  const first = trained[0] ?? 0;
  const map = overviewMap(row);
  map.onclick = (event) => select(Math.floor((event.offsetX / map.clientWidth) * length), "center");
  map.append(marker);
  const view = h("div.card.flush.tokens",
    h("div.controls",
      h("div.toolbar",
        h("span", h("b", count(trained.length)), ` of ${count(length)} tokens trained`),
        h("span.shades", ["≥90%", "≥50%", "≥20%", "≥5%", "<5%"].map((text, index) => h("span", { "data-shade": index, title: "The probability with which it was sampled" }, text))),
        h("div.pager.end",
          button("←", "ArrowLeft", "Previous token", () => (selected === null ? first : selected - 1)),
          button("→", "ArrowRight", "Next token", () => (selected === null ? first : selected + 1)),
          button("‹ Turn", "p", "Previous turn", () => row.turns.findLast((turn) => turn.start < (selected ?? length))?.start, "center"),
          button("Turn ›", "n", "Next turn", () => row.turns.find((turn) => turn.start > (selected ?? -1))?.start, "center"),
          button("Least likely", "l", "The least likely trained token, then the next one", nextLeastLikely, "center"),
        ),
      ),
      map,
      inspector,
    ),
    holder,
  );

  function draw(message) {
    if (signal.aborted) return;
    passages = new Passages(row, spelled);
    fill(holder, passages.element);
    // The page keeps its height, so that a row that grows does not take the reader's place away.
    view.style.minHeight = jump ? "" : `${root.offsetHeight}px`;
    fill(root, message && h("p.notice", message), view);
    const { token } = current().parameters;
    if (/^\d+$/.test(token)) select(Number(token), jump ? "center" : null);
  }
  const waiting = setTimeout(draw, PATIENCE_MS, "Showing IDs while the tokenizer loads…");
  const message = await spell(row).then((spelling) => void (spelled = spelling), (error) => `Showing IDs only. ${error.message}`);
  clearTimeout(waiting);
  draw(message);
}

function positionOf(event) {
  const token = event.target.closest(".token");
  return token && Number(token.dataset.position);
}

function about(row, spelled, position) {
  const [id, logprob] = [row.token_ids[position], row.logprobs[position]];
  const piece = spelled?.pieces.get(id);
  const hex = (bytes) => [...bytes].map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  const sampled = row.turns.some((turn) => turn.start <= position && position < turn.end);
  const trained = row.loss_mask[position] === 1;
  return pairs([
    ["Text", piece ? h("span.mono.exact", piece.text === null ? hex(piece.bytes) : JSON.stringify(piece.text)) : null],
    ["ID", h("span.mono", id)],
    ["Position", count(position)],
    ["Logprob", trained ? `${logprob ?? "not finite"} (${percent(Math.exp(logprob ?? -Infinity))})` : null],
    ["Policy version", sampled ? versionsAt(row, position, position + 1) : null],
    ["Trained", trained ? "yes" : sampled ? "not in this row" : "no, context"],
  ]);
}

/** Draw the whole row as a strip. Each column has the shade of its least likely trained token. */
function overviewMap({ token_ids, loss_mask, logprobs }) {
  const columns = Math.min(MAP_COLUMNS, token_ids.length);
  const lowest = new Map();
  loss_mask.forEach((trained, position) => {
    const column = Math.floor((position * columns) / token_ids.length);
    if (trained) lowest.set(column, Math.min(lowest.get(column) ?? 0, logprobs[position] ?? -Infinity));
  });
  return h("div.map", { title: "The whole row. Click to go there." },
    svg("svg", { viewBox: `0 0 ${columns} 1`, preserveAspectRatio: "none" },
      [...lowest].map(([x, logprob]) => svg("rect", { x, width: 1, height: 1, "data-shade": shade(logprob) }))));
}
