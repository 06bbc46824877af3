// Builds elements, and updates them in place. A string always becomes text, never markup.

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = ["onclick", "onchange", "oninput", "onsubmit", "onkeydown"];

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

/** Makes `parent` hold `children`, keeping the nodes that are there, and so focus and selection. */
export function render(parent, ...children) {
  const before = [...parent.childNodes];
  const after = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  after.forEach((node, index) =>
    before[index] ? update(before[index], node) : parent.append(node),
  );
  before.slice(after.length).forEach((node) => node.remove());
}

function update(old, fresh) {
  if (old === fresh) return;
  if (old.nodeName !== fresh.nodeName || old.dataset?.key !== fresh.dataset?.key) {
    old.replaceWith(fresh);
  } else if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else {
    for (const { name } of [...old.attributes]) {
      // Whether a <details> is open is for the reader to say.
      if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    for (const name of HANDLERS) old[name] = fresh[name];
    if (old.type === "checkbox") old.checked = fresh.checked;
    render(old, [...fresh.childNodes]);
  }
}
