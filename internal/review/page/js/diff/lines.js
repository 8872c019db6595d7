// A row of the diff: its line numbers, and its text with colours and changed words.

import { button, h } from "../dom.js";
import { count } from "../format.js";
import { multiline } from "../text.js";
import { changedWords } from "./words.js";

/** @import { Line, Side } from "./content.js" */
/** @import { Row } from "./hunks.js" */
/** @import { Range } from "./words.js" */
/** @typedef {{line: (side: Side, number: number) => Line}} Text */

// A longer line, as in a minified file, shows this much until the rest is asked for.
const SHOWN_LENGTH = 2000;

/**
 * @param {Row} row
 * @param {Text} text
 * @param {boolean} split
 * @param {(change: () => void) => void} redraw
 */
export function rowElement(row, text, split, redraw) {
  const oldNumber = row.old >= 0 ? row.old : row.partner ?? -1, newNumber = row.new >= 0 ? row.new : row.partner ?? -1;
  const before = oldNumber >= 0 ? text.line("before", oldNumber) : undefined, after = newNumber >= 0 ? text.line("after", newNumber) : undefined;
  const [removed, added] = row.changed && before && after ? changedWords(before.text, after.text) : [[], []];
  const side = (/** @type {Line | undefined} */ line, /** @type {string} */ kind, /** @type {Range[]} */ words, /** @type {number[]} */ numbers) =>
    (line ? h(`div.line${row.changed ? kind : ""}`, numbers.map(numberElement), codeElement(line, words, row.changed, redraw)) : h("div.line.absent"));
  if (split) return h("div.pair", side(before, ".minus", removed, [row.old]), side(after, ".plus", added, [row.new]));
  return row.new >= 0 ? side(after, ".plus", added, [row.old, row.new]) : side(before, ".minus", removed, [row.old, row.new]);
}

/**
 * The number is drawn by the style sheet, so that it is not copied with the text.
 * @param {number} line
 */
function numberElement(line) {
  const element = h("span.number");
  if (line >= 0) element.dataset.line = String(line + 1);
  return element;
}

/**
 * @param {Line} line
 * @param {Range[]} words
 * @param {boolean} changed
 * @param {(change: () => void) => void} redraw
 */
function codeElement({ text, end, colours = [] }, words, changed, redraw) {
  const element = h("code"), length = Math.min(text.length, SHOWN_LENGTH);
  // The text is cut wherever a colour or a changed word ends. Those are only offsets, so they cannot alter it.
  for (let at = 0, c = 0, w = 0; at < length;) {
    while (c < colours.length && colours[c][0] <= at) c++;
    while (w < words.length && words[w][1] <= at) w++;
    const inWord = w < words.length && words[w][0] <= at;
    const next = Math.min(length, colours[c]?.[0] ?? length, words[w]?.[inWord ? 1 : 0] ?? length);
    const classes = [colours[c]?.[1], inWord && "word-changed"].filter(Boolean), piece = multiline(text.slice(at, next));
    element.append(classes.length > 0 ? h(`span.${classes.join(".")}`, piece) : piece);
    at = next;
  }
  if (length < text.length) {
    const more = button("link.more", "more", () => redraw(() => more.replaceWith(multiline(text.slice(length)))), `… ${count(text.length - length, "more character")}`);
    element.append(more);
  }
  if (end && changed) element.dataset.end = end;
  return element;
}
