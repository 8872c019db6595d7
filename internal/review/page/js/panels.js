// The two side panels. Each is a column where there is room, and otherwise opens over the diff.

import { attributes, byId, fill } from "./dom.js";
import { iconButton } from "./icons.js";

/** @typedef {"files" | "steps"} PanelName */

const PANELS = /** @type {const} */ ({
  files: { hasRoom: matchMedia("(min-width: 860px)"), icon: "files", label: "Files (f)" },
  steps: { hasRoom: matchMedia("(min-width: 1180px)"), icon: "clock", label: "Timeline (t)" },
});
const NAMES = /** @type {PanelName[]} */ (["files", "steps"]);

/**
 * @param {PanelName} name
 * @param {boolean} open
 */
export function showPanel(name, open) {
  const { hasRoom, icon, label } = PANELS[name], panel = byId(name);
  if (open && !hasRoom.matches) closeOverlays();
  if (!open && panel.contains(document.activeElement)) byId("changes").focus();
  panel.hidden = !open;
  panel.classList.toggle("overlay", !hasRoom.matches);
  fill(byId(`${name}-toggle`), attributes(iconButton(icon, label, () => showPanel(name, !open)), { "aria-expanded": open, "aria-controls": name }));
}

export function closeOverlays() {
  for (const name of NAMES) {
    if (!PANELS[name].hasRoom.matches && !byId(name).hidden) showPanel(name, false);
  }
}

export function setUpPanels() {
  for (const name of NAMES) {
    const { hasRoom } = PANELS[name];
    hasRoom.onchange = () => showPanel(name, hasRoom.matches);
    showPanel(name, hasRoom.matches);
  }
  document.querySelector("main")?.addEventListener("pointerdown", closeOverlays);
}
