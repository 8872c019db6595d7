// Which words differ between a removed line and the added line that took its place.

import "../../third_party/jsdiff/diff.min.js";

/** @typedef {[from: number, to: number]} Range */
/** @typedef {{value: string, added: boolean, removed: boolean}} Piece */

const { diffWordsWithSpace } = /** @type {{diffWordsWithSpace: (a: string, b: string, options: {maxEditLength: number}) => Piece[] | undefined}} */ (
  Reflect.get(globalThis, "Diff"));

// These bound the work for one line.
const MAX_LENGTH = 2000, MAX_EDITS = 60;
// Lines that have less than this share in common are different lines, and marking nearly all of them would not help.
const MIN_SHARED = 0.4;

/**
 * @param {string} before
 * @param {string} after
 * @returns {[removed: Range[], added: Range[]]}
 */
export function changedWords(before, after) {
  const pieces = Math.max(before.length, after.length) <= MAX_LENGTH && diffWordsWithSpace(before, after, { maxEditLength: MAX_EDITS });
  if (!pieces) return [[], []];
  const visibleLength = (/** @type {string} */ text) => text.replace(/\s/g, "").length;
  const shared = pieces.reduce((n, piece) => n + (piece.added || piece.removed ? 0 : visibleLength(piece.value)), 0);
  if (2 * shared < MIN_SHARED * (visibleLength(before) + visibleLength(after))) return [[], []];
  return [rangesOf(before, pieces.filter((piece) => !piece.added)), rangesOf(after, pieces.filter((piece) => !piece.removed))];
}

/**
 * Returns where a line's changed pieces are. Those with only spaces between them are joined.
 * @param {string} line
 * @param {Piece[]} pieces
 */
function rangesOf(line, pieces) {
  /** @type {Range[]} */
  const ranges = [];
  let at = 0;
  for (const { value, added, removed } of pieces) {
    const last = ranges.at(-1), end = at + value.length;
    if ((added || removed) && last && line.slice(last[1], at).trim() === "") last[1] = end;
    else if (added || removed) ranges.push([at, end]);
    at = end;
  }
  return ranges;
}
