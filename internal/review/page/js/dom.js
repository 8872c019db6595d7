// Making elements, and replacing them without getting in the reader's way.

import { spelled, visible } from "./text.js";

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[] | unknown[]} Child Nodes, strings, lists of them, or nothing that is truthy. */

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Makes an element.
 * @param {string} name as in "tag.class.class"
 * @param {Child[]} children
 */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length > 0) element.className = classes.join(" ");
  return append(element, children);
}

/**
 * @param {HTMLElement} element
 * @param {unknown[]} children
 */
function append(element, children) {
  for (const child of children) {
    if (Array.isArray(child)) append(element, child);
    else if (child) element.append(child instanceof Node ? child : visible(String(child)));
  }
  return element;
}

/**
 * Sets attributes, apart from those that are undefined.
 * @template {Element} E
 * @param {E} element
 * @param {Record<string, string | number | boolean | undefined>} values
 */
export function attributes(element, values) {
  for (const [name, value] of Object.entries(values)) {
    if (value !== undefined) element.setAttribute(name, spelled(String(value)));
  }
  return element;
}

/**
 * @param {string} classes as in "button.primary"
 * @param {string} key by which the focus finds it again after {@link fill}
 * @param {(event: MouseEvent) => void} onclick
 * @param {Child[]} children
 */
export function button(classes, key, onclick, ...children) {
  const element = /** @type {HTMLButtonElement} */ (attributes(h(`button.${classes}`, children), { type: "button", "data-key": key }));
  element.onclick = onclick;
  return element;
}

/**
 * @param {string} label which is also its key
 * @param {boolean | "some"} checked
 * @param {(checked: boolean) => void} onchange
 */
export function checkbox(label, checked, onchange) {
  const element = attributes(document.createElement("input"), { type: "checkbox", "aria-label": label, title: label, "data-key": label });
  element.checked = checked === true;
  element.indeterminate = checked === "some";
  element.onchange = () => onchange(element.checked);
  return element;
}

/**
 * Replaces an element's children, and keeps the keyboard's place.
 * @param {HTMLElement} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  const focused = document.activeElement;
  const hadFocus = focused !== element && element.contains(focused);
  element.replaceChildren();
  append(element, children);
  if (!hadFocus) return;
  const again = element.querySelector(`[data-key="${CSS.escape(focused?.getAttribute("data-key") ?? "")}"]`);
  (again instanceof HTMLElement ? again : byId("changes")).focus({ preventScroll: true });
}

/**
 * Lets the arrow keys, Home and End choose among a list's items.
 * @param {HTMLElement} list
 * @param {string} selector of the items
 */
export function chooseWithArrows(list, selector) {
  list.onkeydown = (event) => {
    const items = /** @type {HTMLElement[]} */ ([...list.querySelectorAll(selector)]);
    const at = items.findIndex((one) => one === document.activeElement);
    const to = items[{ ArrowDown: at + 1, ArrowRight: at + 1, ArrowUp: at - 1, ArrowLeft: at - 1, Home: 0, End: items.length - 1 }[event.key] ?? -1];
    if (to && !event.altKey && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      to.focus();
      to.click();
    }
  };
}

/** Waits while a control is held down. Replacing or moving it before the release would lose the click. */
export async function unpressed() {
  while (document.querySelector("button:active, input:active, a:active, [role=treeitem]:active")) {
    await new Promise((resolve) => setTimeout(resolve, 50));
  }
}

/** Returns a function that reports whether its arguments are other values or objects than the last time. */
export function changeDetector() {
  /** @type {unknown[] | undefined} */
  let last;
  return (/** @type {unknown[]} */ ...values) => {
    const same = last?.length === values.length && values.every((value, i) => value === last?.[i]);
    last = values;
    return !same;
  };
}
