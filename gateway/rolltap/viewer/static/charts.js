// Draws line charts, histograms and ranked bars. They stretch with the page, and their labels are plain elements.

import { h, hideTip, showTip, svg } from "./dom.js";
import { count, number, percent } from "./format.js";
import { go } from "./links.js";

const COLOURS = 6;
const MOST_DOTS = 60;

const colour = (index) => `var(--series-${index % COLOURS})`;
const share = (value) => `${value * 100}%`;

/** Return about `wanted` round values from `low` to `high`. With `cover`, they reach past both ends. */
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
 * Draw a line chart. Each series is `{name, colour, dashed?, points: [[x, y, howMany?], …]}`.
 * The axis is `{name, label(x)}`.
 * `open(x, curve)` gives the address that a click leads to. There is a curve if the click picks out one.
 */
export function lineChart(title, series, axis, { format = number, range = [], noun, open } = {}) {
  const xs = [...new Set(series.flatMap((curve) => curve.points.map(([x]) => x)))].sort((a, b) => a - b);
  const yTicks = ticks(...extent([...range, ...series.flatMap((curve) => curve.points.map(([, y]) => y))]), 5, { cover: true });
  const across = (x) => (xs.length > 1 ? (x - xs[0]) / (xs.at(-1) - xs[0]) : 0.5);
  const down = (y) => (yTicks.at(-1) - y) / (yTicks.at(-1) - yTicks[0]);
  const xTicks = xs.length > 1 ? ticks(xs[0], xs.at(-1), 5, { least: 1 }) : xs;

  const cursor = h("div.cursor", { hidden: true });
  const plot = h("div.plot", { tabindex: 0, role: "img", "aria-label": `${title}, by ${axis.name}` },
    yTicks.map((y) => h("div.rule", { style: { top: share(down(y)) } }, h("span", format(y)))),
    xTicks.map((x) => h("span.tick", { style: { left: share(across(x)) } }, axis.label(x))),
    svg("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" }, series.map((curve) => svg("polyline", {
      points: curve.points.map(([x, y]) => `${across(x) * 1000},${down(y) * 1000}`).join(" "),
      style: { stroke: colour(curve.colour), "stroke-dasharray": curve.dashed ? "5 4" : "none" },
    }))),
    series.filter((curve) => curve.points.length <= MOST_DOTS).map((curve) => curve.points.map(([x, y]) =>
      h("i.dot", { style: { left: share(across(x)), top: share(down(y)), background: colour(curve.colour) } }))),
    cursor,
  );

  let cursorIndex = xs.length - 1;
  function point(index) {
    cursorIndex = Math.max(0, Math.min(xs.length - 1, index));
    cursor.hidden = false;
    cursor.style.left = share(across(xs[cursorIndex]));
    const lines = series.map((curve) => {
      const plotted = curve.points.find(([x]) => x === xs[cursorIndex]);
      return plotted && h("div", swatch(curve), curve.name, " ", h("b", format(plotted[1])), noun && h("span.muted", ` of ${count(plotted[2])} ${noun}`));
    });
    const { left, top } = cursor.getBoundingClientRect();
    showTip({ left: left + 12, top, bottom: top }, h("div.muted", `${axis.name} ${axis.label(xs[cursorIndex])}`), lines);
  }
  function nearest({ clientX }) {
    const { left, width } = plot.getBoundingClientRect();
    const distance = (index) => Math.abs(across(xs[index]) - (clientX - left) / width);
    return xs.reduce((best, _, index) => (distance(index) < distance(best) ? index : best), 0);
  }
  /** Return the curve whose point at `x` is nearest to the pointer, unless another's lies on top of it. */
  function curveAt(x, { clientY }) {
    const { top, height } = plot.getBoundingClientRect();
    const [first, second] = series
      .flatMap((curve) => curve.points.filter(([at]) => at === x).map(([, y]) => ({ curve, y, gap: Math.abs(top + down(y) * height - clientY) })))
      .sort((a, b) => a.gap - b.gap);
    return first.y === second?.y ? undefined : first.curve;
  }
  function openPointed(event) {
    const x = xs[nearest(event)];
    go(open(x, curveAt(x, event)));
  }
  plot.onpointermove = (event) => point(nearest(event));
  plot.onpointerleave = plot.onblur = () => {
    cursor.hidden = true;
    hideTip();
  };
  plot.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) point(cursorIndex + move);
    if (event.key === "Enter" && open) go(open(xs[cursorIndex]));
  };
  // A live chart is drawn anew under a pointer that has not moved, so the click says where it is.
  if (open) plot.onclick = openPointed;
  plot.classList.toggle("clickable", Boolean(open));
  return h("div.chart", plot);
}

const swatch = (series) => h(series.dashed ? "i.swatch.hollow" : "i.swatch", { style: { color: colour(series.colour) } });

export const legend = (series) => h("span.legend", series.map((curve) => h("span", swatch(curve), curve.name)));

/** Draw a histogram. Each bar is `{label, title, count, href}`. */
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

/** Draw ranked bars, as shares of `total`. Each item is `{label, title?, count, href}`. */
export function ranking(items, total) {
  return h("div.ranking", items.map((item) => h("a", { href: item.href },
    h("span.name", { title: item.title }, item.label),
    h("span.track", h("i", { style: { width: share(item.count / total) } })),
    h("b", count(item.count)),
    h("span.muted", percent(item.count / total)),
  )));
}
