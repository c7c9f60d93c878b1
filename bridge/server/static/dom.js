// Strings only ever become text nodes here, so nothing that was said can become markup.

export const byId = (id) => document.getElementById(id);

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
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

const drawn = new WeakMap();

/** Draw items in a parent. Those that have not changed keep their node, its focus and selection. */
export function draw(parent, items, render) {
  const old = drawn.get(parent) ?? new Map();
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
}

const problems = new Map();

/** Show what is wrong with one thing at the top of the page, or with no text, take it away. */
export function report(subject, text) {
  if (text) problems.set(subject, text);
  else problems.delete(subject);
  draw(byId("problems"), new Set(problems.values()), (problem) => el("p", problem));
}

/** A button that shows its failure, and cannot be pressed again while it works. */
export function action(selector, label, work) {
  const button = el(selector, label);
  button.onclick = async () => {
    button.disabled = true;
    try {
      await work();
    } catch (error) {
      report("action", error.message);
      setTimeout(() => report("action"), 8000);
    }
    button.disabled = false;
  };
  return button;
}
