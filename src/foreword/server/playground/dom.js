// The only way that the page makes elements. Strings become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function button(label, action, className = "link") {
  const node = make("button", className, label);
  node.addEventListener("click", action);
  return node;
}

/** As replaceChildren, for lists too long to pass as arguments. */
export function fill(parent, nodes) {
  const fragment = document.createDocumentFragment();
  for (const node of nodes) fragment.append(node);
  parent.replaceChildren(fragment);
}

export const number = new Intl.NumberFormat("en").format;
export const tokenCount = (count) => `${number(count)} token${count === 1 ? "" : "s"}`;
