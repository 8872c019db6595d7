// Which lines of a file are shown, and in which rows. It works on line numbers alone, which count from zero.

/** @import { LineChange } from "../api.js" */
/** @typedef {LineChange & {changed: boolean}} Run Lines that follow each other, and are all changed or all unchanged. */
/** @typedef {{start: number, from: number, to: number, newTo: number}} Gap Hidden lines, in the unchanged run that begins at the old line start. */
/** @typedef {Map<number | "all", {head: number, tail: number}>} Revealed How many more lines each gap shows at its two ends, by its start. */
/** @typedef {{old: number, new: number, changed: boolean, partner?: number}} Row A side that has no line is -1. The partner is the line on the other side to compare words with. */

const CONTEXT = 3;
// Hiding fewer lines than this would save no room.
const MIN_GAP = 3;

/**
 * Returns the file as hunks, which are lists of runs, with the gaps between them.
 * @param {LineChange[]} changes
 * @param {number} oldLines
 * @param {Revealed} revealed
 */
export function hunksOf(changes, oldLines, revealed) {
  /** @type {(Run[] | Gap)[]} */
  const parts = [];
  const add = (/** @type {Run} */ run) => {
    const hunk = parts.at(-1);
    if (rowCount(run, false) === 0) return;
    if (Array.isArray(hunk)) hunk.push(run);
    else parts.push([run]);
  };
  for (let i = 0; i <= changes.length; i++) {
    const start = changes[i - 1]?.old_to ?? 0, end = changes[i]?.old_from ?? oldLines, shift = (changes[i - 1]?.new_to ?? 0) - start;
    const unchanged = (/** @type {number} */ a, /** @type {number} */ b) => add({ old_from: a, old_to: b, new_from: a + shift, new_to: b + shift, changed: false });
    const { head, tail } = revealed.get("all") ?? revealed.get(start) ?? { head: 0, tail: 0 };
    const from = start + head + (i > 0 ? CONTEXT : 0), to = end - tail - (i < changes.length ? CONTEXT : 0);
    if (to - from < MIN_GAP) {
      unchanged(start, end);
    } else {
      unchanged(start, from);
      parts.push({ start, from, to, newTo: to + shift });
      unchanged(to, end);
    }
    if (i < changes.length) add({ ...changes[i], changed: true });
  }
  return parts;
}

/**
 * @param {Run} run
 * @param {boolean} split
 */
export function rowCount(run, split) {
  const removed = run.old_to - run.old_from, added = run.new_to - run.new_from;
  return run.changed && !split ? removed + added : Math.max(removed, added);
}

/**
 * @param {Run} run
 * @param {number} index
 * @param {boolean} split
 * @returns {Row}
 */
export function rowOf(run, index, split) {
  const { changed } = run, removed = run.old_to - run.old_from;
  const oldLine = (/** @type {number} */ i) => (i < removed ? run.old_from + i : -1);
  const newLine = (/** @type {number} */ i) => (run.new_from + i < run.new_to ? run.new_from + i : -1);
  if (split || !changed) return { old: oldLine(index), new: newLine(index), changed };
  if (index < removed) return { old: oldLine(index), new: -1, changed, partner: newLine(index) };
  return { old: -1, new: newLine(index - removed), changed, partner: oldLine(index - removed) };
}
