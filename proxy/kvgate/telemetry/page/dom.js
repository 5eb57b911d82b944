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

// Nodes are reused by their place, so the focus has to follow its tenant when the order changes.
function show(id, ...children) {
  const parent = document.getElementById(id);
  const focused = parent.contains(document.activeElement) && document.activeElement;
  const nameOf = (node) => JSON.stringify({ ...node.dataset });
  const [name, preventScroll] = focused ? [nameOf(focused), !focused.matches(":focus-visible")] : [];
  patchChildren(parent, [...el("div", {}, ...children).childNodes]);
  if (!focused || (focused.isConnected && nameOf(focused) === name)) return;
  const heir = [...parent.querySelectorAll(focused.localName)].find((node) => nameOf(node) === name);
  if (heir) heir.focus({ preventScroll });
  else focused.blur();
}

const row = (name, ...cells) =>
  el("tr", {}, el("th", { scope: "row" }, name), cells.map((cell) => el("td", {}, cell)));

// A column is its heading, and the period that its figures cover.
function table(columns, rows) {
  const headings = columns.map(([text, period]) => el("th", { scope: "col" }, text, period && el("small", {}, period)));
  return el("table", {}, el("thead", {}, el("tr", {}, headings)), el("tbody", {}, rows));
}

// Pairs of a name and its value.
const facts = (pairs) =>
  el("dl", { class: "facts" }, pairs.filter(Boolean).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));

// Keeps a name in a right-to-left script from reordering the words around it.
const named = (name) => el("bdi", {}, name);

const empty = (text) => el("p", { class: "empty" }, text);
