// Line charts, histograms and ranked bars. They stretch with the page, and their labels are plain elements.

import { h, hideTip, showTip, svg } from "./dom.js";
import { count, number, percent } from "./format.js";
import { go } from "./links.js";

const COLOURS = 6;
const MOST_DOTS = 60;

const colour = (index) => `var(--series-${index % COLOURS})`;
const share = (value) => `${value * 100}%`;

/** Round values from `low` to `high`, about `wanted` of them. With `cover`, they reach past both ends. */
function ticks(low, high, wanted, { least = 0, cover = false } = {}) {
  const rough = (high - low) / wanted || Math.abs(high) || 1;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough));
  const first = cover ? Math.floor(low / step) : Math.ceil(low / step);
  const last = cover ? Math.max(Math.ceil(high / step), first + 1) : Math.floor(high / step);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

/**
 * Each series is `{name, colour, dashed?, points: [[x, y, howMany?], …]}`. The axis is `{name, label(x)}`.
 * `open(x)` gives the address that a click leads to.
 */
export function lineChart(title, series, axis, { format = number, range = [], noun, open } = {}) {
  const xs = [...new Set(series.flatMap((one) => one.points.map(([x]) => x)))].sort((a, b) => a - b);
  const yTicks = ticks(...extent([...range, ...series.flatMap((one) => one.points.map(([, y]) => y))]), 5, { cover: true });
  const across = (x) => (xs.length > 1 ? (x - xs[0]) / (xs.at(-1) - xs[0]) : 0.5);
  const down = (y) => (yTicks.at(-1) - y) / (yTicks.at(-1) - yTicks[0]);
  const xTicks = xs.length > 1 ? ticks(xs[0], xs.at(-1), 5, { least: 1 }) : xs;

  const cursor = h("div.cursor", { hidden: true });
  const plot = h("div.plot", { tabindex: 0, role: "img", "aria-label": `${title}, by ${axis.name}` },
    yTicks.map((y) => h("div.rule", { style: { top: share(down(y)) } }, h("span", format(y)))),
    xTicks.map((x) => h("span.tick", { style: { left: share(across(x)) } }, axis.label(x))),
    svg("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" }, series.map((one) => svg("polyline", {
      points: one.points.map(([x, y]) => `${across(x) * 1000},${down(y) * 1000}`).join(" "),
      style: { stroke: colour(one.colour), "stroke-dasharray": one.dashed ? "5 4" : "none" },
    }))),
    series.filter((one) => one.points.length <= MOST_DOTS).map((one) => one.points.map(([x, y]) =>
      h("i.dot", { style: { left: share(across(x)), top: share(down(y)), background: colour(one.colour) } }))),
    cursor,
  );

  let at = xs.length - 1;
  function point(index) {
    at = Math.max(0, Math.min(xs.length - 1, index));
    cursor.hidden = false;
    cursor.style.left = share(across(xs[at]));
    const lines = series.map((one) => {
      const found = one.points.find(([x]) => x === xs[at]);
      return found && h("div", swatch(one), one.name, " ", h("b", format(found[1])), noun && h("span.muted", ` of ${count(found[2])} ${noun}`));
    });
    const { left, top } = cursor.getBoundingClientRect();
    showTip({ left: left + 12, top, bottom: top }, h("div.muted", `${axis.name} ${axis.label(xs[at])}`), lines);
  }
  function nearest({ clientX }) {
    const { left, width } = plot.getBoundingClientRect();
    const distance = (index) => Math.abs(across(xs[index]) - (clientX - left) / width);
    return xs.reduce((best, _, index) => (distance(index) < distance(best) ? index : best), 0);
  }
  plot.onpointermove = (event) => point(nearest(event));
  plot.onpointerleave = plot.onblur = () => {
    cursor.hidden = true;
    hideTip();
  };
  plot.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) point(at + move);
    if (event.key === "Enter" && open) go(open(xs[at]));
  };
  // A live chart is drawn anew under a pointer that has not moved, so the click says where it is.
  if (open) plot.onclick = (event) => go(open(xs[nearest(event)]));
  plot.classList.toggle("clickable", Boolean(open));
  return h("div.chart", plot);
}

const swatch = (series) => h(series.dashed ? "i.swatch.hollow" : "i.swatch", { style: { color: colour(series.colour) } });

export const legend = (series) => h("span.legend", series.map((one) => h("span", swatch(one), one.name)));

/** Each bar is `{label, title, count, href}`. */
export function histogram(bars) {
  const most = extent(bars.map((bar) => bar.count))[1];
  const total = bars.reduce((sum, bar) => sum + bar.count, 0);
  const few = bars.length <= 10;
  return h("div.histogram", bars.map((bar, index) => {
    const text = `${bar.title}: ${count(bar.count)} (${percent(bar.count / total)})`;
    const tip = (event) => showTip(event.currentTarget.firstChild.getBoundingClientRect(), text);
    const events = { onpointerenter: tip, onfocus: tip, onpointerleave: hideTip, onblur: hideTip };
    return h(bar.count ? "a" : "div", bar.count ? { href: bar.href, "aria-label": text, ...events } : {},
      h("i", { style: { height: share(bar.count / most) } }, few && h("b", count(bar.count))),
      h(few ? "span" : "span.edge", (few || index % 4 === 0) && bar.label),
    );
  }));
}

/** Each item is `{label, title?, count, href}`. The bars are shares of `total`. */
export function ranking(items, total) {
  return h("div.ranking", items.map((item) => h("a", { href: item.href },
    h("span.name", { title: item.title }, item.label),
    h("span.track", h("i", { style: { width: share(item.count / total) } })),
    h("b", count(item.count)),
    h("span.muted", percent(item.count / total)),
  )));
}
