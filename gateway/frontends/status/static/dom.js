// Builds and updates elements. Strings only ever become text nodes or attribute values.

const SVG_TAGS = new Set(["svg", "path", "rect"]);

export const byId = (id) => document.getElementById(id);

// h("td.number", {title: "…"}, children…). Attributes and children that are null or false are left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

// Changes only what differs, so that the focus, a selection and the scroll position all stay.
export function update(parent, ...children) {
  const focused = document.activeElement;
  const wanted = document.createDocumentFragment();
  wanted.append(...present(children));
  patchChildren(parent, wanted);
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // its row has moved
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  const keyOf = (node, place) => `${node.nodeName} ${node.dataset?.key ?? place}`;
  const old = new Map([...parent.childNodes].map((node, place) => [keyOf(node, place), node]));
  const nodes = wanted.map((node, place) => {
    const kept = old.get(keyOf(node, place));
    old.delete(keyOf(node, place));
    return kept ? patch(kept, node) : node;
  });
  const places = new Map(nodes.map((node, place) => [node, place]));
  for (const node of [...parent.childNodes]) if (!places.has(node)) node.remove();

  let next = parent.firstChild;
  for (const node of nodes) {
    // Move a row that goes down, and not all those that it passes: the browser anchors its view to them.
    while (next !== node && next?.nextSibling && places.get(next) > places.get(next.nextSibling)) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return node;
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, model);
  return node;
}
