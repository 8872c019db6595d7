// The listed files: which are shown, chosen and viewed.

import { call, failureOf } from "./api.js";
import { state, update } from "./state.js";

/** @import { FileReview, ReviewResult } from "./api.js" */

/** @type {Promise<unknown>} Marks are saved one after the other, so that the last one holds. */
let saving = Promise.resolve();

/**
 * Names a file through all its changes. A path may be listed for the working tree and for branches, and no branch's
 * name has a colon.
 * @param {FileReview} file
 */
export const idOf = (file) => `${file.branch ?? ""}:${file.path}`;

/**
 * Returns each path once, for the totals.
 * @param {FileReview[]} files
 */
export const distinct = (files) => [...new Map(files.toReversed().map((file) => [file.path, file])).values()];

/** @param {FileReview} file */
export const hasSides = (file) => file.conflict === "files" || file.conflict === "commits";

/** @param {FileReview} file */
export const canChoose = (file) => state.review?.can_apply === true && !file.branch && !hasSides(file);

export const chosenFiles = () => state.files.filter((file) => state.chosen.has(idOf(file)) && canChoose(file));

/**
 * @param {FileReview[]} files
 * @param {boolean} chosen
 */
export function choose(files, chosen) {
  update({ chosen: withAll(state.chosen, files.filter(canChoose).map(idOf), chosen) });
}

/** @param {FileReview} file */
export const isViewed = (file) => state.viewed.has(file.key);

/**
 * @param {FileReview} file
 * @param {boolean} viewed
 */
export function setViewed(file, viewed) {
  update({ viewed: withAll(state.viewed, [file.key], viewed), updated: withAll(state.updated, [idOf(file)], false) });
  saving = saving.then(() => call("mark", { key: file.key, viewed })).catch((thrown) => update({ trouble: failureOf(thrown) }));
}

/**
 * @param {Set<string>} set
 * @param {string[]} members
 * @param {boolean} present
 */
function withAll(set, members, present) {
  const copy = new Set(set);
  for (const member of members) {
    if (present) copy.add(member);
    else copy.delete(member);
  }
  return copy;
}

/**
 * Returns the files whose paths hold every word of a filter.
 * @param {FileReview[]} files
 * @param {string} filter
 */
function matching(files, filter) {
  const words = filter.toLowerCase().split(" ").filter(Boolean);
  return words.length === 0 ? files : files.filter((file) => words.every((word) => `${file.path}\n${file.from ?? ""}`.toLowerCase().includes(word)));
}

/** @param {string} filter */
export function setFilter(filter) {
  update({ filter, shown: matching(state.files, filter) });
}

/**
 * Returns the state for a review that takes the place of the one on the screen.
 * @param {ReviewResult} review
 */
export function stateWith(review) {
  const files = review.files ?? [], before = state.listed;
  const isUpdated = (/** @type {FileReview} */ file) => before.size > 0 && (!before.has(file.key) || state.updated.has(idOf(file)));
  return {
    review, files, shown: matching(files, state.filter), updated: new Set(files.filter(isUpdated).map(idOf)),
    listed: new Set(files.map((file) => file.key)), chosen: new Set(files.map(idOf).filter((id) => state.chosen.has(id))),
  };
}
