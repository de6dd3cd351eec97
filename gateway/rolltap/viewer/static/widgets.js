// Makes the small parts that several pages use.

import { fill, h } from "./dom.js";
import { count, parseJson } from "./format.js";
import { changed, go, listLink } from "./links.js";

const CLAMP_CHARACTERS = 2400;
const CLAMP_LINES = 30;
const TYPING_MS = 200;

export const status = (name) => h("span.status", { "data-status": name }, name);
export const tag = (text) => h("span.tag", text);
export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p", advice));

export const breadcrumb = () => h("a.muted", { href: listLink() }, "Sessions /");

export function card(title, note, ...content) {
  return h("section.card", h("header", h("h2", title), h("span.muted", note)), content);
}

export function emptyStore(store) {
  if (store.progress !== null) return empty("Reading the store…");
  return empty(
    "No sessions yet",
    "Point an agent's ", h("code", "base_url"), " at a gateway that has this store, or run ", h("code", "rolltap eval"),
    " or ", h("code", "rolltap train"), " on it. Sessions show up here as they begin.",
  );
}

/** Make a menu that sets one of the page's parameters. Its `show` redraws it only if the options have changed. */
export function picker(name, all) {
  const select = h("select", { "aria-label": all, onchange: () => go(changed({ [name]: select.value, page: null })) });
  let shown;
  select.show = (choices, parameters) => {
    const value = parameters[name] ?? "";
    const options = new Map([["", all], ...choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]))]);
    if (!options.has(value)) options.set(value, value);
    const wanted = JSON.stringify([...options]);
    if (wanted !== shown) fill(select, [...options].map(([key, text]) => Object.assign(h("option", text), { value: key })));
    shown = wanted;
    if (select.value !== value) select.value = value;
    select.classList.toggle("set", value !== "");
  };
  select.show([], {});
  return select;
}

/** Make an input that sets a parameter once typing pauses, without a history entry for each letter. */
export function field(name, attributes) {
  let timer;
  // This is the address's last value. If the address then has another, that was not typed here.
  let applied = null;
  function apply() {
    if (!input.isConnected || !input.validity.valid) return;
    applied = input.value;
    location.replace(changed({ [name]: applied, page: null }));
  }
  const input = h("input", { ...attributes, oninput: () => {
    clearTimeout(timer);
    timer = setTimeout(apply, TYPING_MS);
  } });
  input.show = (parameters) => {
    const wanted = parameters[name] ?? "";
    if (wanted === applied) return;
    clearTimeout(timer);
    input.value = applied = wanted;
  };
  return input;
}

/** Make a list whose lines open `address(item)`. Each column is [class, heading, what it sorts by, its cell]. */
export function listTable(columns, items, { sort, order }, address) {
  const heading = ([kind, name, key]) => {
    const on = key === sort;
    const href = changed({ sort: key, order: on && order === "descending" ? "ascending" : null, page: null });
    return h(`th.${kind}`, { "aria-sort": on && order }, key ? h("a", { href, "aria-label": `Sort by ${name}` }, name) : name);
  };
  const line = (item) => {
    function onclick(event) {
      if (event.target.closest("a") || getSelection().toString()) return;
      event.currentTarget.querySelector("[data-item]").focus({ preventScroll: true });
      go(address(item));
    }
    const data = ([kind, name, key, cell]) => h(`td.${kind}`, { "data-name": name, "data-none": item[key] === null }, cell(item));
    return h("tr", { onclick }, columns.map(data));
  };
  return h("div.card.flush", h("table.list", h("thead", h("tr", columns.map(heading))), h("tbody", items.map(line))));
}

/** Make links of which one is the current. Each is `[text, address, isCurrent, key]`. */
export function tabs(label, items) {
  const item = ([text, href, on, key]) => h("a", { href, "aria-current": on && "true", "data-key": key }, text);
  return h("nav.tabs", { "aria-label": label }, items.map(item));
}

export function stepLink(text, href, key) {
  return href ? h("a.button", { href, "data-key": key }, text) : h("span.button.off", text);
}

export function pager({ page, pages }) {
  return pages > 1 && h("nav.pager", { "aria-label": "Pages of the list" },
    h("span.muted", `Page ${count(page)} of ${count(pages)}`),
    stepLink("‹ Previous", page > 1 && changed({ page: page - 1 }), "["),
    stepLink("Next ›", page < pages && changed({ page: page + 1 }), "]"),
  );
}

/** Show text as it is. A long text shows only its start until the rest is asked for. */
export function longText(text) {
  const start = text.slice(0, CLAMP_CHARACTERS).split("\n").slice(0, CLAMP_LINES).join("\n");
  if (text.length - start.length < 200) return h("div.text", text);
  const more = h("button.quiet", { onclick: () => fill(block, text) }, `Show ${count(text.length - start.length)} more characters`);
  const block = h("div.text", start, "…\n", more);
  return block;
}

export function pairs(entries) {
  return h("dl.pairs", entries.filter(([, value]) => value !== null).map(([name, value]) => [h("dt", name), h("dd", value)]));
}

/** Show pairs in a line. It wraps between them, and not within one. */
export function facts(entries) {
  return h("dl.card.facts", entries.filter(([, value]) => value !== null).map(([name, value]) => h("div", h("dt", name), h("dd", value))));
}

/** Show a JSON object as a table, so that code in its strings keeps its lines. Anything else stays as it is. */
export function jsonView(text) {
  const value = parseJson(text);
  if (!value || Object.getPrototypeOf(value) !== Object.prototype) return h("div.mono", longText(text));
  const spell = (part) => (typeof part === "string" ? part || '""' : JSON.stringify(part, null, 2));
  return h("div.mono", pairs(Object.entries(value).map(([name, part]) => [name, longText(spell(part))])));
}
