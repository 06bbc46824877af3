// Builds elements, and updates them in place. A string always becomes text, never markup.

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = [
  "onclick",
  "onchange",
  "oninput",
  "onsubmit",
  "onkeydown",
  "onblur",
  "onpointermove",
  "onpointerleave",
];

/** `h("a.button", { href }, "text", child)`. Attributes may be left out; so is what is null or false. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag || "div"), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS(SVG, tag), classes, rest);
}

function fill(element, classes, rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (name === "class") classes.push(value);
    else if (isPresent(value) || value === "")
      element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.some(Boolean)) element.classList.add(...classes.filter(Boolean));
  element.append(...present(rest));
  return element;
}

const isPresent = (value) =>
  value !== null && value !== undefined && value !== false && value !== "";
const present = (children) => children.flat(Infinity).filter(isPresent);

/**
 * Makes `parent` hold `children`, keeping the nodes that are there, and so focus and selection.
 * A node stands for a new one of the same tag, first class and `data-key`.
 */
export function render(parent, ...children) {
  const focused = parent.contains(document.activeElement) && document.activeElement;
  const spare = Map.groupBy(parent.childNodes, kindOf);
  const after = present(children).map((child) => {
    const fresh = child instanceof Node ? child : new Text(child);
    return update(spare.get(kindOf(fresh))?.shift() ?? fresh, fresh);
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of after) {
    // A node that is moved loses the focus, so the others move round it.
    if (node === next || (focused && node.contains(focused))) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  if (focused && !focused.isConnected) parent.closest("[tabindex]")?.focus({ preventScroll: true });
}

const kindOf = (node) => `${node.nodeName} ${node.classList?.[0]} ${node.dataset?.key}`;

function update(old, fresh) {
  if (old === fresh) return old;
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else {
    for (const { name } of [...old.attributes]) {
      // Whether a <details> is open is for the reader to say.
      if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value && name !== "open") old.setAttribute(name, value);
    }
    for (const name of HANDLERS) old[name] = fresh[name];
    if (old.type === "checkbox") old.checked = fresh.checked;
    render(old, [...fresh.childNodes]);
  }
  return old;
}
