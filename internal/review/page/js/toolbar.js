// The bar above the diff, which stays in view: what is shown, its totals, and what can be done with it.

import { apply, capture, discard, pull, restore, undo } from "./actions.js";
import { attributes, button, byId, changeDetector, fill, h } from "./dom.js";
import { choose, chosenFiles, distinct, setFilter } from "./files.js";
import { count } from "./format.js";
import { icon, iconButton } from "./icons.js";
import { lineCounts } from "./labels.js";
import { factsOf, titleOf } from "./moments.js";
import { go } from "./route.js";
import { state, update } from "./state.js";

/** @import { FileReview, Moment } from "./api.js" */

const changed = changeDetector();

/** @param {boolean} split */
export function setSplit(split) {
  localStorage.setItem("split", String(split));
  update({ split });
}

function layoutSwitch() {
  const option = (/** @type {boolean} */ split, /** @type {string} */ label) =>
    attributes(iconButton(split ? "split" : "unified", label, () => setSplit(split)), { "aria-pressed": split === state.split });
  return attributes(h("span.switch", option(false, "One column (s)"), option(true, "Side by side (s)")), { role: "group", "aria-label": "Layout" });
}

/** @param {string[]} others the names of the other sandboxes */
function comparison(others) {
  const { sandbox, against = "" } = state.route;
  const select = attributes(document.createElement("select"), { class: "button", "aria-label": "Compare with", "data-key": "against" });
  select.append(new Option("vs. the project", ""), ...others.map((name) => new Option(`vs. ${name}`, name)));
  select.value = against;
  select.onchange = () => go({ sandbox, against: select.value });
  return select;
}

/** @param {Moment} moment */
function stepButtons(moment) {
  const { checkpoint } = moment;
  return [
    checkpoint && button("button", "restore", () => restore(checkpoint.id, titleOf(moment)), "Restore…"),
    moment.can_undo && button("button", "undo", () => undo(moment), icon("undo"), "Undo…"),
  ];
}

/** Reports whether all of the work can be applied. */
export function canApplyAll() {
  const { review, files } = state;
  return Boolean(review?.can_apply && !review.refusal && (files.length > 0 || review.branches || review.folders));
}

function unappliedButtons() {
  const { review } = state, chosen = chosenFiles();
  if (chosen.length > 0) {
    return [
      button("button.quiet", "clear", () => choose(chosen, false), "Clear"),
      button("button.bad", "discard", () => discard(chosen), `Discard ${chosen.length}…`),
      button("button.primary", "apply", () => apply(chosen), `Apply ${chosen.length}…`),
    ];
  }
  const applyAll = button("button.primary", "apply", () => apply(), "Apply…");
  applyAll.disabled = !canApplyAll();
  return [
    iconButton("refresh", "Look for newer changes, such as those of background processes", capture),
    review?.can_apply && [
      attributes(button("button", "pull", pull, icon("pull"), "Pull", review.project_moved && h("span.dot.accent")),
        { title: review.project_moved ? "The project has changes that the sandbox lacks" : "Bring the project's changes into the sandbox" }),
      applyAll,
    ],
  ];
}

function title() {
  const { route: { sandbox, step, against }, moment } = state;
  if (against) return `${sandbox} compared with ${against}`;
  if (!step) return "Unapplied changes";
  if (moment?.undoes) return "What the undo took back";
  if (moment?.checkpoint?.reason === "apply") return "What this apply wrote";
  return moment?.entry?.kind === "command" ? "Command" : "Step";
}

/** @param {FileReview[]} files */
const totals = (files) => [h("span", count(files.length, "file")), lineCounts(files)];

/** Moves the keyboard to the bar's first control. */
export function focusToolbar() {
  /** @type {HTMLElement | null} */ (byId("toolbar").querySelector("select, button"))?.focus();
}

export function drawToolbar() {
  const { route, review, files, filter, moment, failure, sandboxes = [] } = state;
  const others = sandboxes.map((box) => box.name).filter((name) => name !== route.sandbox);
  if (!changed(route, review, moment, failure, filter, state.chosen, state.split, others.join())) return;
  fill(byId("toolbar"), route.sandbox && !failure && [
    h("div.heading",
      h("h2", title()),
      h("span.facts",
        moment && factsOf(moment),
        review?.branch && h("span.branch", icon("branch"), review.branch),
        files.length > 0 && totals(distinct(files)),
        filter && button("link", "unfiltered", () => setFilter(""), "Remove the filter"))),
    h("div.row",
      !route.step && others.length > 0 && comparison(others),
      files.length > 0 && layoutSwitch(),
      moment ? stepButtons(moment) : !route.step && !route.against && unappliedButtons()),
  ]);
}
