// The file tree. Only the rows in view exist, so the keyboard's place is an id, and the focus stays on the tree itself.

import { discardChosenOr } from "./actions.js";
import { goToFile, onCurrentFile } from "./diff/list.js";
import { attributes, byId, changeDetector, checkbox, fill, h } from "./dom.js";
import { canChoose, choose, idOf, isViewed, setFilter, setViewed } from "./files.js";
import { number } from "./format.js";
import { icon } from "./icons.js";
import { fileIcon, lineCounts } from "./labels.js";
import { closeOverlays } from "./panels.js";
import { state } from "./state.js";
import { treeRows } from "./treerows.js";

/** @import { FileReview } from "./api.js" */
/** @import { TreeRow } from "./treerows.js" */

const ROW_HEIGHT = 28; // as in layout.css
const SPARE_ROWS = 10;

const tree = byId("tree"), filter = /** @type {HTMLInputElement} */ (byId("filter"));
const filesChanged = changeDetector(), marksChanged = changeDetector(), routeChanged = changeDetector();
/** @type {Set<string>} */
const folded = new Set();
/** @type {TreeRow[]} */
let rows = [];
let active = "";

/**
 * @param {FileReview[]} files
 * @returns {boolean | "some" | undefined} undefined if none of them can be chosen
 */
function choiceOf(files) {
  const possible = files.filter(canChoose), chosen = possible.filter((file) => state.chosen.has(idOf(file))).length;
  if (possible.length === 0) return undefined;
  return chosen === possible.length || (chosen > 0 && "some");
}

/** @param {TreeRow} row */
function open(row) {
  active = row.id;
  if (row.isFolder) {
    if (!folded.delete(row.id)) folded.add(row.id);
    rows = treeRows(state.shown, folded);
    drawRows();
  } else {
    closeOverlays();
    goToFile(row.files[0]);
  }
}

/**
 * @param {TreeRow} row
 * @param {number} index
 */
function rowElement(row, index) {
  const { id, name, depth, files, isFolder } = row, choice = choiceOf(files), viewed = files.every(isViewed);
  const element = attributes(h(`div.tree-row${viewed ? ".viewed" : ""}`,
    h("span.indent", isFolder ? [icon("chevron"), icon("folder")] : fileIcon(files[0])),
    h("span.name", name),
    !isFolder && state.updated.has(idOf(files[0])) && attributes(h("span.dot.warn"), { title: "changed while shown" }),
    viewed ? attributes(h("span.good", icon("check")), { role: "img", "aria-label": "viewed" })
      : isFolder ? h("span.counts.faint", number(files.length)) : lineCounts(files),
    state.review?.can_apply && h("span.choice", choice !== undefined && attributes(checkbox(`Choose ${name}`, choice, (on) => choose(files, on)), { tabindex: -1 }))), {
    id: `tree-row-${index}`, role: "treeitem", title: id, "aria-level": depth + 1, "aria-selected": id === active,
    "aria-expanded": isFolder ? !folded.has(id) : undefined, "aria-checked": choice === "some" ? "mixed" : choice,
  });
  element.style.setProperty("--depth", String(depth));
  element.onmousedown = (event) => {
    event.preventDefault(); // The focus would go with a checkbox when its row is redrawn.
    tree.focus();
  };
  element.onclick = (event) => {
    if (!(event.target instanceof HTMLInputElement)) open(row);
  };
  return element;
}

function drawRows() {
  const holder = byId("tree-rows");
  holder.style.height = `${rows.length * ROW_HEIGHT}px`;
  const first = Math.max(0, Math.floor(tree.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
  const drawn = rows.slice(first, first + Math.ceil(tree.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS);
  holder.style.paddingTop = `${first * ROW_HEIGHT}px`;
  fill(holder, drawn.map((row, i) => rowElement(row, first + i)));
  tree.setAttribute("aria-activedescendant", holder.querySelector('[aria-selected="true"]')?.id ?? "");
}

/** @param {number} index */
function activate(index) {
  if (!rows[index]) return;
  active = rows[index].id;
  tree.scrollTop = Math.min(Math.max(tree.scrollTop, (index + 2) * ROW_HEIGHT - tree.clientHeight), Math.max(index - 1, 0) * ROW_HEIGHT);
  drawRows();
}

export function drawTree() {
  const { shown, files, route } = state;
  if (routeChanged(route)) folded.clear();
  if (filter.value !== state.filter) filter.value = state.filter;
  if (filesChanged(shown)) rows = treeRows(shown, folded);
  if (!marksChanged(shown, state.chosen, state.viewed, state.updated)) return;
  const viewed = files.filter(isViewed).length, choice = choiceOf(shown);
  fill(byId("tree-head"), files.length > 0 && [
    attributes(h("progress"), { max: files.length, value: viewed, "aria-label": "Files viewed" }),
    h("span.grow", `${number(viewed)} of ${number(files.length)} viewed`, shown.length < files.length && `, ${number(shown.length)} shown`),
    choice !== undefined && checkbox("Choose all that are shown", choice, (on) => choose(shown, on)),
  ]);
  drawRows();
}

tree.onscroll = drawRows;
new ResizeObserver(drawRows).observe(tree);
onCurrentFile((file) => activate(rows.findIndex((row) => !row.isFolder && row.files[0].key === file.key)));

tree.onkeydown = (event) => {
  const at = rows.findIndex((one) => one.id === active), row = rows[at];
  const page = Math.floor(tree.clientHeight / ROW_HEIGHT), isOpen = row?.isFolder && !folded.has(row.id);
  /** @type {Record<string, () => unknown>} */
  const keys = {
    ArrowDown: () => activate(at + 1),
    ArrowUp: () => activate(at - 1),
    PageDown: () => activate(Math.min(at + page, rows.length - 1)),
    PageUp: () => activate(Math.max(at - page, 0)),
    Home: () => activate(0),
    End: () => activate(rows.length - 1),
    ArrowRight: () => (row?.isFolder && !isOpen ? open(row) : activate(at + 1)),
    ArrowLeft: () => (isOpen ? open(row) : activate(rows.findLastIndex((other, i) => i < at && other.depth < row.depth))),
    Enter: () => row && open(row),
    " ": () => row && choose(row.files, choiceOf(row.files) !== true),
    x: () => keys[" "](),
    d: () => row && discardChosenOr(row.files),
    v: () => row && !row.isFolder && setViewed(row.files[0], !isViewed(row.files[0])),
  };
  if (!Object.hasOwn(keys, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  keys[event.key]();
};

filter.oninput = () => setFilter(filter.value);
filter.onkeydown = (event) => {
  const first = rows.findIndex((row) => !row.isFolder);
  if (first < 0 || (event.key !== "Enter" && event.key !== "ArrowDown")) return;
  event.preventDefault();
  tree.focus();
  activate(first);
  if (event.key === "Enter") open(rows[first]);
};
