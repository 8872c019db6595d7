// The icons: strokes on a grid of 16 by 16.

import { attributes, button } from "./dom.js";

const SQUARE = "M4 2.5h8A1.5 1.5 0 0 1 13.5 4v8a1.5 1.5 0 0 1-1.5 1.5H4A1.5 1.5 0 0 1 2.5 12V4A1.5 1.5 0 0 1 4 2.5z";
const PANEL = "M3 2.5h10A1.5 1.5 0 0 1 14.5 4v8a1.5 1.5 0 0 1-1.5 1.5H3A1.5 1.5 0 0 1 1.5 12V4A1.5 1.5 0 0 1 3 2.5z";
const RING = "M8 1.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13z";

const PATHS = {
  added: `${SQUARE}M8 5.5v5M5.5 8h5`,
  deleted: `${SQUARE}M5.5 8h5`,
  modified: `${SQUARE}M8 7a1 1 0 1 0 0 2 1 1 0 0 0 0-2z`,
  renamed: `${SQUARE}M5.5 8h5M8.5 6l2 2-2 2`,
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5v.01",
  folder: "M1.5 4a1 1 0 0 1 1-1H6l1.5 2h6a1 1 0 0 1 1 1v6a1 1 0 0 1-1 1h-11a1 1 0 0 1-1-1z",
  chevron: "M6 4l4 4-4 4",
  check: "M3 8.5l3.5 3.5L13 4.5",
  close: "M4 4l8 8M12 4l-8 8",
  up: "M8 10V2.5M5 5.5l3-3 3 3M3 13.5h1M7.5 13.5h1M12 13.5h1",
  down: "M8 6v7.5M5 10.5l3 3 3-3M3 2.5h1M7.5 2.5h1M12 2.5h1",
  unfold: "M5 4.5l3-3 3 3M5 11.5l3 3 3-3M3 8h1M7.5 8h1M12 8h1",
  refresh: "M13.5 8a5.5 5.5 0 1 1-1.8-4.07M12.5 1.5v3h-3",
  undo: "M5.5 3l-3 3 3 3M2.5 6H10a3.5 3.5 0 0 1 0 7H7",
  pull: "M8 2v8M5 7l3 3 3-3M2.5 13.5h11",
  apply: "M8 10V2M5 5l3-3 3 3M2.5 13.5h11",
  branch: "M4.5 5v6M4.5 2a1.5 1.5 0 1 0 0 3 1.5 1.5 0 0 0 0-3zM4.5 11a1.5 1.5 0 1 0 0 3 1.5 1.5 0 0 0 0-3zM11.5 2.5a1.5 1.5 0 1 0 0 3 1.5 1.5 0 0 0 0-3zM11.5 5.5c0 3-7 1.5-7 5",
  commit: "M8 5.5a2.5 2.5 0 1 0 0 5 2.5 2.5 0 0 0 0-5zM1 8h4.5M10.5 8H15",
  command: "M3 4.5L6.5 8 3 11.5M8.5 12H13",
  edit: "M2.5 13.5l.7-3.2L11 2.5 13.5 5l-7.8 7.8z",
  tag: "M2 2.5h5.5l6.5 6.5-5 5-7-6.5zM5 5.5v.01",
  refused: `${RING}M3.5 3.5l9 9`,
  clock: `${RING}M8 4.5V8l2.5 1.5`,
  help: `${RING}M6 6.3a2 2 0 1 1 2.8 1.8c-.5.3-.8.6-.8 1.2M8 11.5v.01`,
  diff: "M8 2v7M4.5 5.5h7M4.5 13h7",
  files: `${PANEL}M6 2.5v11`,
  unified: `${PANEL}M1.5 8h13`,
  split: `${PANEL}M8 2.5v11`,
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  const namespace = "http://www.w3.org/2000/svg";
  const svg = attributes(document.createElementNS(namespace, "svg"), { class: `icon icon-${name}`, viewBox: "0 0 16 16", "aria-hidden": true });
  svg.append(attributes(document.createElementNS(namespace, "path"), { d: PATHS[name] }));
  return svg;
}

/**
 * @param {IconName} name
 * @param {string} label
 * @param {() => void} onclick
 */
export function iconButton(name, label, onclick) {
  return attributes(button("icon-button", name, onclick, icon(name)), { "aria-label": label, title: label });
}
