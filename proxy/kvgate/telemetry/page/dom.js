// The page's only way to make content. A string becomes a text node, so a name is never markup.

const SVG_TAGS = new Set(["svg", "path", "rect"]);

function el(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

// Changes only what differs, so that selected text and scroll positions outlive a refresh.
function patchChildren(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => (present[index] ? patch(present[index], node) : parent.append(node)));
  for (const node of present.slice(wanted.length)) node.remove();
}

function patch(old, node) {
  if (old.isEqualNode(node)) return;
  const shape = (n) => `${n.nodeName} ${n.getAttributeNames?.()}`;
  if (node instanceof Text || shape(old) !== shape(node)) return old.replaceWith(node);
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  patchChildren(old, [...node.childNodes]);
}

function show(id, ...children) {
  patchChildren(document.getElementById(id), [...el("div", {}, ...children).childNodes]);
}

const row = (name, ...cells) =>
  el("tr", {}, el("th", { scope: "row" }, name), cells.map((cell) => el("td", {}, cell)));

// `columns` maps each heading to its explanation.
function table(columns, rows) {
  const headings = Object.entries(columns).map(([text, title]) => el("th", { scope: "col", title }, text));
  return el("table", {}, el("thead", {}, el("tr", {}, headings)), el("tbody", {}, rows));
}

// Pairs of a name and its value.
const facts = (pairs) =>
  el("dl", { class: "facts" }, pairs.filter(Boolean).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));

// Keeps a name in a right-to-left script from reordering the words around it.
const named = (name) => el("bdi", {}, name);

const empty = (text) => el("p", { class: "empty" }, text);
