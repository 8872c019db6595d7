// The blocks that make up a file's card: notes, images, rows of lines, and the gaps between hunks.

import { failureOf } from "../api.js";
import { attributes, button, fill, h } from "../dom.js";
import { hasSides } from "../files.js";
import { count, size } from "../format.js";
import { iconButton } from "../icons.js";
import { Block, RowBlock } from "./blocks.js";
import { hunksOf, rowCount } from "./hunks.js";
import { imagePair } from "./images.js";

/** @import { Card } from "./card.js" */
/** @import { Slice } from "./blocks.js" */
/** @import { Content } from "./content.js" */
/** @import { Gap, Run } from "./hunks.js" */

const BLOCK_ROWS = 40;
const REVEAL_STEP = 20;
const GAP_HEIGHT = 28, NOTE_HEIGHT = 44, IMAGE_HEIGHT = 320;

/**
 * @param {Card} card
 * @param {Content} content
 */
export function blocksOf(card, content) {
  const { file } = card, { before, after, changes } = content;
  // A file that has only one side has nothing to put beside it, unless that is the very conflict.
  const split = card.split && Boolean((before && after) || hasSides(file));
  const blocks = notesOn(card, content).map((text) => new Block(text, NOTE_HEIGHT, () => h("p.note", text)));
  if (before?.media_type || after?.media_type) {
    blocks.push(new Block(`${file.key} images`, IMAGE_HEIGHT, () => imagePair(file, content, card.redraw)));
  }
  const parts = changes.length > 0 || card.revealed.size > 0 ? hunksOf(changes, before?.lines ?? 0, card.revealed) : [];
  parts.forEach((part, i) => {
    if (!Array.isArray(part)) blocks.push(gapBlock(card, content, part, i === 0, i === parts.length - 1));
    else for (const slices of slicesOf(part, split)) blocks.push(new RowBlock(content, slices, split, card.redraw));
  });
  return blocks.length > 0 ? blocks : [new Block("empty", NOTE_HEIGHT, () => h("p.note", before?.size || after?.size ? "No line changed." : "The file is empty."))];
}

/**
 * Says what the lines cannot show.
 * @param {Card} card
 * @param {Content} content
 */
function notesOn({ file }, { before, after, remark }) {
  const ends = (/** @type {boolean | undefined} */ crlf) => (crlf ? "CRLF" : "LF");
  const sizes = [before, after].flatMap((version) => (version ? size(version.size) : [])).join(" → ");
  return [
    remark && `${remark}.`,
    file.binary && !before?.media_type && !after?.media_type && `Binary, or too large to compare by line: ${sizes}.`,
    before?.lines && after?.lines && before.crlf !== after.crlf && `The line ends changed from ${ends(before.crlf)} to ${ends(after.crlf)}.`,
  ].filter((note) => typeof note === "string").filter(Boolean);
}

/**
 * Cuts a hunk into the rows of each block.
 * @param {Run[]} hunk
 * @param {boolean} split
 */
function slicesOf(hunk, split) {
  /** @type {Slice[][]} */
  const blocks = [];
  let room = 0;
  for (const run of hunk) {
    for (let from = 0, rows = rowCount(run, split); from < rows;) {
      if (room === 0) {
        blocks.push([]);
        room = BLOCK_ROWS;
      }
      const to = Math.min(rows, from + room);
      blocks[blocks.length - 1].push({ run, from, to });
      room -= to - from;
      from = to;
    }
  }
  return blocks;
}

/**
 * @param {Card} card
 * @param {Content} content
 * @param {Gap} gap
 * @param {boolean} isFirst
 * @param {boolean} isLast
 */
function gapBlock(card, content, { start, from, to, newTo }, isFirst, isLast) {
  const reveal = (/** @type {number} */ head, /** @type {number} */ tail) => () => card.reveal((revealed) => {
    const now = revealed.get(start) ?? { head: 0, tail: 0 };
    revealed.set(start, { head: now.head + head, tail: now.tail + tail });
  });
  const block = new Block(`${card.file.key} gap ${from} ${to}`, GAP_HEIGHT, () => {
    const heading = h("code.heading"), stepwise = to - from > REVEAL_STEP;
    // The heading only helps the reader, so a failure to load it is left for the lines themselves to show.
    if (!isLast) content.headingAbove(newTo, () => heading.isConnected).then((text) => fill(heading, text), failureOf);
    return h("div.gap",
      stepwise && !isFirst && iconButton("down", `Show the next ${REVEAL_STEP} lines`, reveal(REVEAL_STEP, 0)),
      stepwise && !isLast && iconButton("up", `Show the ${REVEAL_STEP} lines before`, reveal(0, REVEAL_STEP)),
      attributes(button("link", "all", reveal(Infinity, 0), count(to - from, "unchanged line")), { title: "Show them all" }),
      heading);
  });
  block.startsHunk = !isLast;
  return block;
}
