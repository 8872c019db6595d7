// Of a long list, only the items near the screen are elements. Padding stands for the others.

import { byId } from "../dom.js";

/**
 * @typedef {object} Item
 * @property {number} height measured, or guessed if it has never been on the page
 * @property {HTMLElement | undefined} element
 * @property {() => HTMLElement} mount makes the element
 * @property {() => void} [release] lets go of whatever else it keeps for the element
 */

/** @param {Item} item */
export function unmount(item) {
  if (item.element?.contains(document.activeElement)) byId("changes").focus({ preventScroll: true });
  item.element?.remove();
  item.element = undefined;
  item.release?.();
}

/**
 * Gives a container the items that lie between two heights, and returns them with their tops. An element that stays is
 * not touched, so it keeps its focus and selection.
 * @template {Item} T
 * @param {HTMLElement} container
 * @param {T[]} items
 * @param {number} from
 * @param {number} to
 */
export function showWindow(container, items, from, to) {
  /** @type {[item: T, top: number][]} */
  const shown = [];
  let top = 0, above = 0, below = 0;
  for (const item of items) {
    if (top + item.height >= from && top <= to) {
      shown.push([item, top]);
    } else {
      if (top > to) below += item.height;
      else above += item.height;
      if (item.element) unmount(item);
    }
    top += item.height;
  }
  let next = container.firstChild;
  for (const [item] of shown) {
    const element = item.element ?? item.mount();
    if (element === next) next = next.nextSibling;
    else container.insertBefore(element, next);
  }
  container.style.paddingTop = `${above}px`;
  container.style.paddingBottom = `${below}px`;
  return shown;
}

/**
 * Returns the item at a height, or the last one, and how far into it that height is.
 * @template {Item} T
 * @param {T[]} items not empty
 * @param {number} y
 * @returns {[item: T, offset: number]}
 */
export function itemAt(items, y) {
  let i = 0;
  while (i < items.length - 1 && y >= items[i].height) y -= items[i++].height;
  return [items[i], y];
}

/**
 * Returns the height of all that comes before an item, or without one of all the items.
 * @param {Item[]} items
 * @param {Item} [item]
 */
export function topOf(items, item) {
  let top = 0;
  for (let i = 0; i < items.length && items[i] !== item; i++) top += items[i].height;
  return top;
}
