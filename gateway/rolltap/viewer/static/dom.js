// Makes elements. Every string among the children becomes a text node, so nothing is ever parsed as markup.

const present = (child) => child !== null && child !== undefined && child !== false && child !== "";

function nodes(children) {
  return children.flat(Infinity).filter(present).map((child) => {
    if (child instanceof Node) return child;
    const text = new Text();
    text.textContent = child;
    return text;
  });
}

function build(element, classes, children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (!present(value)) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else element.setAttribute(name, value);
  }
  element.classList.add(...classes);
  for (const node of nodes(children)) element.append(node);
  return element;
}

/** Make an element, as in `h("a.quiet", {href}, "text")`. The attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, children);
}

export function svg(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, children);
}

/** Replace an element's children. The keyboard's focus moves to the new element that stands for the old one. */
export function fill(element, ...children) {
  const identity = (node) => node.getAttribute("aria-label") ?? node.dataset.key ?? node.getAttribute("href");
  const focused = element.contains(document.activeElement) && identity(document.activeElement);
  element.replaceChildren(...nodes(children));
  if (!focused) return;
  const candidates = [...element.querySelectorAll("a, button, input, select, [tabindex]")];
  candidates.find((node) => identity(node) === focused)?.focus({ preventScroll: true });
}

/** Returns `keep(name, data, make)`, which makes an element anew only if its data has changed. So what the
 * reader has unfolded stays open while a live page grows. */
export function keeper() {
  const cache = new Map();
  return (name, data, make) => {
    const text = JSON.stringify(data);
    if (cache.get(name)?.text !== text) cache.set(name, { text, element: make() });
    return cache.get(name).element;
  };
}

const tip = document.querySelector("#tip");

/** Show the tooltip beside a rectangle of the window. */
export function showTip({ left, top, bottom }, ...children) {
  fill(tip, children);
  tip.hidden = false;
  const fitsBelow = bottom + tip.offsetHeight + 16 < innerHeight;
  tip.style.left = `${Math.max(8, Math.min(left, innerWidth - tip.offsetWidth - 24))}px`;
  tip.style.top = `${fitsBelow ? bottom + 8 : top - tip.offsetHeight - 8}px`;
}

export function hideTip() {
  tip.hidden = true;
}
