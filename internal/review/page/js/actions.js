// What the buttons do. Each takes the files or the plan from the screen before it asks, so that a diff which arrives
// meanwhile is not the one that is acted on.

import { commitList } from "./commits.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { canChoose, chosenFiles, distinct, hasSides, idOf, isViewed } from "./files.js";
import { count } from "./format.js";
import { fileIcon, fileName, fileTags, folderChanges, lineCounts } from "./labels.js";
import { titleOf } from "./moments.js";
import { act } from "./outcome.js";
import { state } from "./state.js";
import { multiline, sentence } from "./text.js";

/** @import { FileReview, Moment } from "./api.js" */

// A question lists this many files. Those with a warning come first.
const LISTED = 200;

/** @param {FileReview[]} files */
function fileList(files) {
  const warns = (/** @type {FileReview} */ file) => Number(Boolean(file.steers || file.conflict || state.updated.has(idOf(file))));
  return h("ul.box.file-list",
    files.toSorted((a, b) => warns(b) - warns(a)).slice(0, LISTED).map((file) => h("li", fileIcon(file), fileName(file), fileTags(file), lineCounts([file]))),
    files.length > LISTED && h("li.faint", `and ${count(files.length - LISTED, "more file")}`));
}

/** @param {FileReview[]} files */
const named = (files) => files.map(({ key, path }) => ({ key, path }));

/** @param {FileReview[]} files */
const described = (files) => (files.length === 1 ? files[0].path : count(files.length, "file"));

/** @param {FileReview[]} [chosen] without them, it applies everything */
export async function apply(chosen) {
  const { route: { sandbox }, review } = state;
  if (!review) return;
  const files = chosen ?? state.files, branches = chosen ? [] : review.branches ?? [];
  const commits = branches.reduce((n, branch) => n + (branch.commit_count ?? 0), 0);
  const what = count(distinct(files).length, "file") + (commits > 0 ? ` and ${count(commits, "commit")}` : "");
  const steering = distinct(files.filter((file) => file.steers)).length, viewed = files.filter(isViewed).length;
  const hidden = chosen ? 0 : files.length - state.shown.length;
  const agreed = await ask(`Apply ${what} from ${sandbox} to the project?`, { label: "Apply", kind: "primary" },
    review.surprises?.map((line) => h("p.callout.warn", sentence(line))),
    steering > 0 && h("p.callout.warn", `${count(steering, "file")} here can run or steer programs on your machine.`),
    files.some((file) => file.conflict) && h("p.callout.warn", "The files that were held back are written just as they are shown."),
    hidden > 0 && h("p.callout.warn", `This includes ${count(hidden, "file")} that the filter hides.`),
    branches.map(commitList),
    files.length > 0 && fileList(files),
    !chosen && folderChanges(review.folders),
    h("p.faint", viewed > 0 && `You have viewed ${viewed} of ${files.length}. `,
      chosen && review.branches && "The commits stay in the sandbox. ", "Your own edits are merged, never overwritten. You can undo this."));
  if (!agreed) return;
  act(sandbox, "apply", chosen ? { sandbox, chosen: named(chosen) } : { sandbox, plan: review.plan }, ({ checkpoint }) => ({
    text: `Applied ${what} to the project.`,
    undo: checkpoint ? () => undoApply(sandbox, checkpoint) : undefined,
  }));
}

/**
 * @param {string} sandbox
 * @param {string} checkpoint
 */
function undoApply(sandbox, checkpoint) {
  act(sandbox, "undo-apply", { sandbox, checkpoint }, ({ branches = [] }) => ({
    text: `${["The apply is undone, and its work is unapplied again", ...branches.map((branch) => branch.summary)].join("; ")}.`,
  }));
}

/**
 * @param {string} sandbox
 * @param {string} checkpoint of a discard or a pull
 */
function undoStep(sandbox, checkpoint) {
  act(sandbox, "undo-step", { sandbox, checkpoint }, () => ({ text: `The step ${checkpoint} is undone.` }));
}

/** @param {Moment} moment one that can be undone */
export async function undo(moment) {
  const { sandbox } = state.route, { checkpoint } = moment;
  if (!checkpoint) return;
  const isApply = checkpoint.reason === "apply";
  const agreed = await ask(`Undo this ${isApply ? "apply" : "step"} of ${sandbox}?`, { label: "Undo", kind: "primary" },
    h("pre.box", multiline(titleOf(moment))),
    h("p", isApply ? "The project's files and branches go back to how they were, and the work stays in the sandbox." : "What it changed in the sandbox is put back, and later work stays.",
      " If any of those files has changed since, nothing is undone."));
  if (agreed) (isApply ? undoApply : undoStep)(sandbox, checkpoint.id);
}

/** @param {FileReview[]} files */
export async function discard(files) {
  const { route: { sandbox }, review } = state;
  const agreed = await ask(`Discard the changes to ${count(files.length, "file")} in ${sandbox}?`, { label: "Discard", kind: "danger" },
    fileList(files),
    review?.branches && h("p.callout.warn", "The sandbox's commits stay as they are. What they change in these files still lands with them."),
    h("p.faint", "The sandbox's files go back to how it got them, and the project is not touched. You can undo this."));
  if (!agreed) return;
  act(sandbox, "discard", { sandbox, chosen: named(files) }, ({ checkpoint = "" }) => ({
    text: `Discarded the changes to ${described(files)}.`, undo: () => undoStep(sandbox, checkpoint),
  }));
}

/** @param {FileReview[]} files those at the keyboard's place */
export function discardChosenOr(files) {
  const chosen = chosenFiles(), wanted = chosen.length > 0 ? chosen : files.filter(canChoose);
  if (wanted.length > 0) discard(wanted);
}

const SETTLED = { sandbox: "Kept the sandbox's side of", project: "Kept the project's side of", markers: "Marked both sides in" };

/**
 * Settles one conflict. That changes only the sandbox and can be undone, so it does not ask.
 * @param {FileReview} file
 * @param {keyof typeof SETTLED} keep
 */
export function settle(file, keep) {
  const { sandbox } = state.route;
  act(sandbox, "pull", { sandbox, on_conflict: keep, chosen: named([file]) }, ({ checkpoint, conflicts }) => ({
    text: conflicts ? `${SETTLED[keep]} ${file.path}.` : `The conflict in ${file.path} cannot be settled by itself. Settle all of them at once, at the top of the diff.`,
    failed: !conflicts,
    undo: checkpoint ? () => undoStep(sandbox, checkpoint) : undefined,
  }));
}

/** @param {keyof typeof SETTLED} keep */
export async function settleAll(keep) {
  const { sandbox } = state.route, files = state.files.filter(hasSides);
  const how = keep === "markers"
    ? "Where both changed the same lines, the file gets both versions between conflict markers, for the agent to settle."
    : `Where both changed the same lines, the ${keep}'s side is kept.`;
  const agreed = await ask(`Pull into ${sandbox}, and settle ${count(files.length, "conflict")}?`, { label: "Pull", kind: "primary" },
    fileList(files), h("p", "The project's changes and commits are merged into the sandbox. ", how), h("p.faint", "The project is not touched. You can undo this."));
  if (!agreed) return;
  act(sandbox, "pull", { sandbox, on_conflict: keep, chosen: named(files), everything: true }, ({ checkpoint, conflicts = [] }) => ({
    text: conflicts.length > 0 ? `Pulled. ${SETTLED[keep]} ${conflicts.length === 1 ? conflicts[0] : count(conflicts.length, "file")}.` : "Pulled, with no conflict.",
    undo: checkpoint ? () => undoStep(sandbox, checkpoint) : undefined,
  }));
}

export function pull() {
  const { sandbox } = state.route;
  if (state.files.some(hasSides)) {
    ask("Settle the conflicts first", undefined, h("p", "A pull must know which side to keep. Choose at the top of the diff, or in each file."), fileList(state.files.filter(hasSides)));
    return;
  }
  act(sandbox, "pull", { sandbox }, ({ checkpoint, changed_count: n = 0 }) => ({
    text: checkpoint ? `Pulled from the project: ${count(n, "file")} changed.` : "The project has nothing new.",
    undo: checkpoint ? () => undoStep(sandbox, checkpoint) : undefined,
  }));
}

export function capture() {
  const { sandbox } = state.route;
  act(sandbox, "capture", { sandbox }, ({ checkpoint }) => ({
    text: checkpoint ? `Found newer changes, and saved them as ${checkpoint}.` : "Nothing is newer than what is shown.",
  }));
}

/**
 * @param {string} sandbox
 * @param {string} checkpoint
 */
function restoreNow(sandbox, checkpoint) {
  act(sandbox, "restore", { sandbox, checkpoint }, ({ changed_count: n = 0, undo: before = "" }) => ({
    text: `Restored ${checkpoint}: ${count(n, "file")} changed. The state before is ${before}.`, undo: () => restoreNow(sandbox, before),
  }));
}

/**
 * @param {string} checkpoint
 * @param {string} title of its step
 */
export async function restore(checkpoint, title) {
  const { sandbox } = state.route;
  const agreed = await ask(`Restore ${sandbox} to ${checkpoint}?`, { label: "Restore", kind: "primary" }, h("pre.box", multiline(title)),
    h("p", "The workspace goes back to how it was just after this. Its present state is saved first."));
  if (agreed) restoreNow(sandbox, checkpoint);
}
