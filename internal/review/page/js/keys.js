// The keys that work anywhere on the page, and the list of them.

import { apply, discardChosenOr } from "./actions.js";
import { toggleApprovals } from "./approvals.js";
import { ask } from "./dialog.js";
import { currentCard, goToFile, stepFile, stepHunk } from "./diff/list.js";
import { attributes, byId, fill, h } from "./dom.js";
import { choose, chosenFiles, idOf, isViewed, setFilter, setViewed } from "./files.js";
import { stepSandbox } from "./header.js";
import { iconButton } from "./icons.js";
import { dismissOutcome, focusUndo } from "./outcome.js";
import { closeOverlays, showPanel } from "./panels.js";
import { state } from "./state.js";
import { focusTimeline } from "./timeline.js";
import { canApplyAll, focusToolbar, setSplit } from "./toolbar.js";

/** @import { Card } from "./diff/card.js" */

/** @param {(card: Card) => void} use */
const withCard = (use) => () => {
  const card = currentCard();
  if (card) use(card);
};

/** @param {Card} card */
function toggleViewed({ file }) {
  const viewed = !isViewed(file);
  setViewed(file, viewed);
  if (!viewed) return;
  goToFile(file); // From the summary, the next file would be this one.
  stepFile(1);
}

function nextConflict() {
  const at = state.files.findIndex((file) => file === currentCard()?.file);
  const next = state.files.find((file, i) => file.conflict && i > at) ?? state.files.find((file) => file.conflict);
  if (!next) return;
  if (!state.shown.includes(next)) setFilter("");
  goToFile(next);
}

function applyChosenOrAll() {
  if (chosenFiles().length > 0) apply(chosenFiles());
  else if (canApplyAll()) apply();
}

/**
 * @param {"files" | "steps"} panel
 * @param {() => void} focus
 */
const inPanel = (panel, focus) => () => {
  showPanel(panel, true);
  focus();
};

/** @type {[key: string, label: string, run: () => void][]} */
const KEYS = [
  ["j", "Next file", () => stepFile(1)],
  ["k", "Previous file", () => stepFile(-1)],
  ["n", "Next hunk", () => stepHunk(1)],
  ["p", "Previous hunk", () => stepHunk(-1)],
  ["c", "Next conflict", nextConflict],
  ["]", "Next sandbox", () => stepSandbox(1)],
  ["[", "Previous sandbox", () => stepSandbox(-1)],
  ["v", "Mark the file as viewed, and go on", withCard(toggleViewed)],
  ["o", "Fold or unfold the file", withCard((card) => card.toggle())],
  ["e", "Show all of the file", withCard((card) => card.showAll())],
  ["s", "Side by side, or one column", () => setSplit(!state.split)],
  ["x", "Choose the file", withCard(({ file }) => choose([file], !state.chosen.has(idOf(file))))],
  ["a", "Apply the chosen files, or all", applyChosenOrAll],
  ["d", "Discard the chosen files, or this one", withCard(({ file }) => discardChosenOr([file]))],
  ["/", "Filter the files", inPanel("files", () => byId("filter").focus())],
  ["f", "Go to the file tree", inPanel("files", () => byId("tree").focus())],
  ["t", "Go to the timeline", inPanel("steps", focusTimeline)],
  ["b", "Go to the buttons above the diff", focusToolbar],
  ["u", "Go to the last action's Undo", focusUndo],
  ["w", "Go to the approvals, or fold them", toggleApprovals],
  ["?", "Show these keys", showHelp],
];

function showHelp() {
  const licence = (/** @type {string} */ name) => attributes(h("a", name), { href: `/page/third_party/${name}/LICENSE`, target: "_blank" });
  ask("Keys", undefined,
    h("dl.keys", KEYS.map(([key, label]) => h("div", h("dt", h("kbd", key)), h("dd", label)))),
    h("p.faint.small", "The arrow keys move in the tree, the timeline and the sandboxes. Escape goes back to the diff, and there closes a message. This page uses ", licence("highlight.js"), " and ", licence("jsdiff"), "."));
}

export function listenForKeys() {
  fill(byId("help"), iconButton("help", "Keys (?)", showHelp));
  document.addEventListener("keydown", (event) => {
    // Many keyboards need AltGr or Option for the brackets.
    const isShortcut = event.metaKey || ((event.altKey || event.ctrlKey) && !("[]".includes(event.key) && event.altKey));
    if (event.defaultPrevented || isShortcut || document.querySelector("dialog[open]")) return;
    if (event.key === "Escape") {
      if (event.target instanceof Element && event.target.closest("#changes, #outcome")) dismissOutcome();
      closeOverlays();
      byId("changes").focus();
      return;
    }
    const run = KEYS.find(([key]) => key === event.key)?.[2];
    if (!run || (event.target instanceof Element && event.target.matches("input[type=search], select"))) return;
    event.preventDefault();
    run();
  });
  byId("changes").focus();
}
