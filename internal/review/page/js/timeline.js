// The timeline: each step of the sandbox, newest first.

import { attributes, button, byId, changeDetector, chooseWithArrows, fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { factsOf, iconOf, titleOf } from "./moments.js";
import { closeOverlays } from "./panels.js";
import { go, isStep, stepOf } from "./route.js";
import { state } from "./state.js";
import { showOlderMoments } from "./sync.js";

/** @import { Child } from "./dom.js" */

// The list shows this much of a command. Choosing it shows all.
const TITLE_LENGTH = 200;

const list = byId("timeline");
const changed = changeDetector();

/**
 * @param {string | undefined} step
 * @param {boolean} current
 * @param {ReturnType<typeof iconOf>} mark
 * @param {Child[]} children
 */
function item(step, current, { name, tone }, ...children) {
  const choose = (/** @type {MouseEvent} */ event) => {
    go({ sandbox: state.route.sandbox, step });
    if (event.isTrusted) closeOverlays(); // An arrow key clicks too, and then the list stays.
  };
  const element = button("moment", step ?? "unapplied", choose, h(`span.mark.${tone}`, icon(name)), h("span.about", children));
  return h("li", attributes(element, { tabindex: current ? 0 : -1, "aria-current": current || undefined }));
}

export function drawTimeline() {
  const { route, timeline } = state;
  if (!changed(route, timeline)) return;
  const { moments = [], truncated } = timeline;
  fill(list, timeline.version && [
    item(undefined, !route.step && !route.against, { name: "diff", tone: "accent" }, h("strong.title", "Unapplied changes")),
    moments.map((moment) => item(stepOf(moment), isStep(moment, route.step), iconOf(moment),
      h(moment.entry ? "code.title" : "span.title", titleOf(moment).slice(0, TITLE_LENGTH)), factsOf(moment))),
    truncated && h("li.older", button("button.small", "older", showOlderMoments, "Show older")),
  ]);
  // Tab stops only at the current entry, and the arrow keys reach the others.
  if (!list.querySelector("[aria-current]")) list.querySelector(".moment")?.setAttribute("tabindex", "0");
}

export function focusTimeline() {
  /** @type {HTMLElement | null} */ (list.querySelector('.moment[tabindex="0"]'))?.focus();
}

chooseWithArrows(list, ".moment");
