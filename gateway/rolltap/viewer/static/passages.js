// Lays a row's tokens out as passages: context, images and turns. A long row is plain text at first, which
// the browser can search, and each block of it gets an element for every token when it comes into view.

import { picture } from "./conversation.js";
import { fill, h } from "./dom.js";
import { count, number, plural } from "./format.js";
import { earnings } from "./rewards.js";

// A block ends at the first line break after this many tokens, or without one at the most.
const BLOCK = 400;
const LONGEST_BLOCK = 2000;
// The logprobs below which a token takes the next shade: probabilities of 90%, 50%, 20% and 5%.
const SHADES = [0.9, 0.5, 0.2, 0.05].map(Math.log);

export const shade = (logprob) => SHADES.filter((limit) => (logprob ?? -Infinity) < limit).length;

export function versionsAt(row, start, end) {
  const spans = row.versions.filter((span) => span.start < end && start < span.end);
  return [...new Set(spans.map((span) => span.version ?? "unknown"))].join(", ") || "unknown";
}

export class Passages {
  #row;
  #spelled;
  #blocks = [];
  #nearby = new IntersectionObserver(
    (entries) => entries.forEach((entry) => entry.isIntersecting && this.#detail(entry.target)),
    { rootMargin: "600px" },
  );

  /** Without `spelled`, the tokens show as IDs. */
  constructor(row, spelled) {
    this.#row = row;
    this.#spelled = spelled;
    const marked = [...row.turns.map((turn, index) => ({ ...turn, index })), ...row.images];
    const length = row.token_ids.length;
    let previousEnd = 0;
    this.element = h("div.passages", [...marked.sort((a, b) => a.start - b.start), { start: length, end: length }].map((span) => {
      const context = { start: previousEnd, end: span.start };
      previousEnd = span.end;
      return [context, span].filter(({ start, end }) => start < end).map((part) => this.#passage(part));
    }));
    this.element.classList.toggle("ids", !spelled);
  }

  /** Return the element of the token at this position. */
  token(position) {
    const block = this.#blocks.findLast((candidate) => candidate.start <= position);
    this.#detail(block);
    return block.children[position - block.start];
  }

  #text(position) {
    return this.#spelled ? this.#spelled.texts[position] : `${this.#row.token_ids[position]} `;
  }

  #passage(span) {
    const blocks = [];
    for (let start = span.start, end = start + 1; start < span.end; end++) {
      const size = end - start;
      if (end === span.end || size >= LONGEST_BLOCK || (size >= BLOCK && this.#text(end - 1).endsWith("\n"))) {
        blocks.push(this.#block(start, end));
        start = end;
      }
    }
    const kind = span.digest ? "image" : span.trained ? "trained" : "index" in span ? "untrained" : "context";
    return h("section.passage", { "data-kind": kind }, h("header", this.#caption(span)), h("div", span.digest && picture(span.digest), h("div.blocks", blocks)));
  }

  #caption(span) {
    const size = h("span", { title: `Positions ${count(span.start)} to ${count(span.end - 1)}` }, plural(span.end - span.start, "token"));
    if (!("index" in span)) return [h("b", span.digest ? "Image" : "Context"), size];
    const mean = this.#row.logprobs.slice(span.start, span.end).reduce((sum, logprob) => sum + logprob, 0) / (span.end - span.start);
    return [
      h("b", { title: `Sampling ${span.sampling}, ${span.logprob_mode} logprobs` }, `Turn ${span.index + 1}`),
      size,
      h("span", span.trained ? `mean ${number(mean)}` : "not trained here"),
      h("span", span.finish_reason),
      earnings(span),
    ];
  }

  #block(start, end) {
    let text = "";
    for (let position = start; position < end; position++) text += this.#text(position);
    const lines = text.split("\n").length + Math.floor(text.length / 200);
    const block = Object.assign(h("div.block", { style: { "--lines": lines } }, text), { start, end });
    this.#blocks.push(block);
    this.#nearby.observe(block);
    return block;
  }

  #detail(block) {
    if (block.children.length) return;
    this.#nearby.unobserve(block);
    const { token_ids, loss_mask, logprobs } = this.#row;
    fill(block, token_ids.slice(block.start, block.end).map((id, offset) => {
      const position = block.start + offset;
      const lines = this.#text(position).split("\n");
      return h(this.#spelled?.pieces.get(id).special ? "span.token.special" : "span.token",
        { "data-position": position, "data-shade": loss_mask[position] ? shade(logprobs[position]) : null },
        lines.map((line, index) => [index > 0 && [h("i.break"), "\n"], line]),
      );
    }));
  }
}
