// Elements and text. Every string reaches the document through visible(), as text nodes.

const byId = (id) => document.getElementById(id);

// What a reader would miss, or what would reorder the text. The selector that makes an emoji is harmless.
const HIDDEN = /(?:(?!(?<=\p{Extended_Pictographic})\ufe0f)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\ufffd])+/gu;

function spell(character) {
  const code = character.codePointAt(0);
  const hex = (digits) => code.toString(16).padStart(digits, "0");
  return { "\n": "\\n", "\r": "\\r", "\t": "\\t" }[character] ??
    (code < 0x80 ? `\\x${hex(2)}` : code > 0xffff ? `\\U${hex(8)}` : `\\u${hex(4)}`);
}

// visible marks hidden characters, so that they cannot be taken for text that only spells an escape.
function visible(text) {
  const nodes = new DocumentFragment();
  let done = 0;
  for (const run of text.matchAll(HIDDEN)) {
    const mark = document.createElement("span");
    mark.className = "escape";
    mark.textContent = Array.from(run[0], spell).join("");
    nodes.append(text.slice(done, run.index), mark);
    done = run.index + run[0].length;
  }
  nodes.append(text.slice(done));
  return nodes;
}

// block is visible for text whose line ends and tabs are layout.
function block(text) {
  const nodes = new DocumentFragment();
  text.split(/([\n\t]+)/).forEach((piece, i) => nodes.append(i % 2 ? piece : visible(piece)));
  nodes.normalize();
  return nodes;
}

// h makes an element from "tag.class.class" and children: nodes, strings, lists, or nothing that is truthy.
function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return append(element, children);
}

function append(element, children) {
  for (const child of children.flat(Infinity)) {
    if (child) element.append(child instanceof Node ? child : visible(String(child)));
  }
  return element;
}

// keyed names an element, so that the focus finds it again after fill.
function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

function button(name, key, onclick, ...children) {
  return Object.assign(keyed(key, h(`button.${name}`, children)), { type: "button", onclick });
}

// fill replaces an element's children, and keeps the keyboard's place.
function fill(element, ...children) {
  const key = element.contains(document.activeElement) && document.activeElement.dataset.key;
  element.replaceChildren();
  append(element, children);
  if (key) {
    const again = [...element.querySelectorAll("[data-key]")].find((e) => e.dataset.key === key);
    (again ?? byId("detail")).focus({ preventScroll: true });
  }
}

// unpressed waits while a control is held down: replacing or moving it before the release would lose the click.
async function unpressed() {
  while (document.querySelector("button:active, summary:active")) await new Promise((resolve) => setTimeout(resolve, 50));
}

// changed reports whether a view's data differ from those it was last drawn with.
const drawn = new Map();
function changed(view, ...data) {
  const before = drawn.get(view);
  drawn.set(view, JSON.stringify(data));
  return before !== drawn.get(view);
}

const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function clock(time) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? {} : { month: "short", day: "numeric" };
  return date.toLocaleString(undefined, { ...day, hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
}

const duration = (ms) => (ms < 1000 ? `${ms} ms` : `${(ms / 1000).toFixed(1)} s`);

// ask resolves to whether the person agreed. The focus starts on Cancel, so that a held key agrees to nothing.
function ask(title, verb, ...body) {
  const dialog = byId("question");
  const cancel = button("button", "cancel", () => dialog.close(""), "Cancel");
  fill(dialog, h("div.stack", Object.assign(h("h2", title), { id: "question-title" }), body,
    h("div.row", h("span.grow"), cancel, button("button.primary", "agree", () => dialog.close("yes"), verb))));
  dialog.returnValue = "";
  dialog.showModal();
  cancel.focus();
  return new Promise((resolve) => { dialog.onclose = () => resolve(dialog.returnValue === "yes"); });
}

