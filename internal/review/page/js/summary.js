// What comes before the files: conflicts, warnings and commits, or a step's command and output.

import { settleAll, undo } from "./actions.js";
import { commitList } from "./commits.js";
import { goToFile } from "./diff/list.js";
import { attributes, button, byId, changeDetector, fill, h } from "./dom.js";
import { hasSides, setFilter } from "./files.js";
import { count } from "./format.js";
import { icon } from "./icons.js";
import { folderChanges } from "./labels.js";
import { titleOf } from "./moments.js";
import { state } from "./state.js";
import { multiline, sentence } from "./text.js";

/** @import { FileReview, Moment, ReviewResult } from "./api.js" */
/** @import { Child } from "./dom.js" */

const LISTED_CONFLICTS = 12;

const changed = changeDetector();

/**
 * @param {string} title
 * @param {Child[]} more
 */
const empty = (title, ...more) => h("div.empty", h("h3", title), more);

/** @param {FileReview[]} files */
function links(files) {
  const open = (/** @type {FileReview} */ file) => {
    setFilter("");
    goToFile(file);
  };
  return h("p.row", files.slice(0, LISTED_CONFLICTS).map((file) => button("link", file.key, () => open(file), h("code", file.path))),
    files.length > LISTED_CONFLICTS && h("span.faint", `and ${files.length - LISTED_CONFLICTS} more`));
}

/** @param {string} refusal */
function obstacles(refusal) {
  const conflicts = state.files.filter(hasSides), held = state.files.filter((file) => file.conflict === "held");
  // A conflict between files needs no words of the server's, since the buttons do what they advise.
  const onlyFiles = conflicts.length > 0 && conflicts.every((file) => file.conflict === "files");
  return h("section.callout.bad.stack.obstacles",
    h("h3", icon("warning"), conflicts.length > 0 ? `${count(conflicts.length, "conflict")} with the project` : "This cannot be applied as it is"),
    h("p", onlyFiles ? "You and the sandbox changed the same things. Choose a side in each file or for all of them, or apply only other files." : sentence(refusal)),
    conflicts.length + held.length > 0 && links([...conflicts, ...held]),
    conflicts.length > 0 && h("div.row",
      button("button.small", "all project", () => settleAll("project"), "Keep the project's in all…"),
      button("button.small", "all sandbox", () => settleAll("sandbox"), "Keep the sandbox's in all…"),
      button("button.small", "all markers", () => settleAll("markers"), "Leave them to the agent…")));
}

/** @param {ReviewResult} review */
function plan({ refusal, surprises = [], branches = [], folders, notices = [] }) {
  return [
    refusal && obstacles(refusal),
    surprises.map((line) => h("p.callout.warn", sentence(line))),
    branches.map(commitList),
    folderChanges(folders),
    notices.map((line) => h("p.faint.small", sentence(line))),
  ];
}

/** @param {Moment} moment */
function step(moment) {
  const { entry, checkpoint, has_output: hasOutput } = moment;
  const isCommand = entry?.kind === "command";
  return h("section.box.step",
    h("pre.command", isCommand && entry.tool === "exec" && h("span.prompt", "$ "), multiline(titleOf(moment))),
    hasOutput && attributes(h("pre.output", multiline(state.output ?? "")), { tabindex: 0, "aria-label": "Output" }),
    isCommand && !hasOutput && !entry.detail && h("p.faint.small", "No output is on record."),
    [entry?.detail, checkpoint?.note].map((text) => text && h("pre", multiline(text))));
}

/** Says why no file is listed. */
function noFiles() {
  const { route, review, files, filter, moment, timeline: { moments = [], head } } = state;
  if (!review) {
    if (!route.step || moment?.checkpoint) return empty("Comparing…");
    return !moment && state.timeline.version && empty("That step is not among the latest");
  }
  if (files.length > 0) return empty(`No file matches “${filter}”`, button("button", "all", () => setFilter(""), "Show all files"));
  if (review.branches || review.folders || review.refusal) return undefined;
  if (route.against) return empty("The two have the same files");
  if (route.step) return empty("No file changed here", h("p", "Ignored files and git's own are not shown."));
  // A timeline that is older than the review may lack the very apply that left nothing.
  const lastApply = head === review.checkpoint && moments.find((one) => one.can_undo && one.checkpoint?.reason === "apply");
  return empty("Nothing to apply", h("p", "The sandbox has no work that the project lacks."),
    lastApply && button("button", "undo", () => undo(lastApply), icon("undo"), "Undo the last apply…"));
}

function content() {
  const { route, sandboxes, review, moment, failure } = state;
  if (!route.sandbox) return sandboxes?.length === 0 && empty("This project has no sandbox yet", h("p", "One appears here when an agent first uses it."));
  if (failure) {
    const missing = [route.sandbox, route.against].find((name) => name && !sandboxes?.some((box) => box.name === name));
    if (missing) return empty(`There is no sandbox “${missing}”`, h("p", "Choose one at the top of the page."));
    return empty(route.step ? `There is no step “${route.step}”` : failure.message, h("p", "Choose one in the timeline."));
  }
  return [
    moment && step(moment),
    route.against && state.files.length > 0 && h("p.faint.small", h("span.bad", "−"), ` is ${route.against}, and `, h("span.good", "+"), ` is ${route.sandbox}.`),
    review && plan(review),
    state.shown.length === 0 && noFiles(),
  ];
}

export function drawSummary() {
  const { route, review, moment, output, failure, shown } = state;
  if (!changed(route, review, moment, output, failure, state.sandboxes?.length, shown.length === 0 && state.filter, shown.length === 0 && !moment && state.timeline)) return;
  fill(byId("summary"), content());
  // The end of an output says how the command went.
  const box = byId("summary").querySelector(".output");
  box?.scrollTo(0, box.scrollHeight);
}
