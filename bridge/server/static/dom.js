// Strings only ever become text nodes here, so nothing that was said can become markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat().filter((child) => child != null && child !== false);

/** `el("p.muted", {title: "…"}, "text", child)`. Children that are null or false are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(node, properties);
    Object.assign(node.style, style);
  }
  node.append(...present(children));
  return node;
}

/** As `el`, for SVG, where everything is an attribute. */
export function svg(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...present(children));
  return node;
}

/** Writing the same text again would end a selection, and be read aloud again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const drawn = new WeakMap();

/**
 * Draw items in a parent. Those that have not changed keep their node, its focus and selection.
 * If the focused one goes, the focus passes to a link that replaces it, or else to the parent: never to a button.
 */
export function draw(parent, items, render) {
  const old = drawn.get(parent) ?? new Map();
  const focused = document.activeElement;
  const focusedAt = [...parent.children].findIndex((child) => child.contains(focused));
  const nodes = new Map();
  for (const item of items) {
    let key = JSON.stringify(item);
    while (nodes.has(key)) key += " ";
    nodes.set(key, old.get(key) ?? render(item));
  }
  for (const [key, node] of old) if (!nodes.has(key)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes.values()) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  drawn.set(parent, nodes);
  if (focused !== document.activeElement) restoreFocus(parent, focused, focusedAt);
}

function restoreFocus(parent, lost, at) {
  const isTwin = (link) => link.getAttribute("href") === lost.getAttribute("href");
  const twin = [...parent.querySelectorAll("a[href]")].find(isTwin);
  const heir = lost.isConnected ? lost : (twin ?? parent.children[at]?.querySelector("a[href]") ?? parent);
  if (heir.tabIndex < 0) heir.tabIndex = -1;
  heir.focus({ preventScroll: true });
}

/** Offer `[value, label]` pairs. An unchanged list is left alone, as it may be open. */
export function offer(select, choices, chosen = select.value) {
  draw(select, choices, ([value, label]) => el("option", { value }, label));
  if (select.value !== chosen && choices.some(([value]) => value === chosen)) select.value = chosen;
}

/** Keep a node's height in a CSS variable, for what has to stay clear of it. */
export function publishHeight(node, variable, signal) {
  const publish = () => document.documentElement.style.setProperty(variable, `${node.offsetHeight}px`);
  const observer = new ResizeObserver(publish);
  observer.observe(node);
  signal?.addEventListener("abort", () => observer.disconnect());
}
