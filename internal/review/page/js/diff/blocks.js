// The parts of a card that come and go as it is scrolled.

import { failureOf } from "../api.js";
import { button, fill, h } from "../dom.js";
import { sentence } from "../text.js";
import { rowOf } from "./hunks.js";
import { rowElement } from "./lines.js";

/** @import { Content, Side } from "./content.js" */
/** @import { Row, Run } from "./hunks.js" */
/** @typedef {{run: Run, from: number, to: number}} Slice Some rows of a run. */

/** The height of a row that does not wrap, as in diff.css. */
export const ROW_HEIGHT = 20;

export class Block {
  /** @type {HTMLElement | undefined} */ element;
  startsHunk = false;

  /**
   * @param {string} key the same for a block that looks the same
   * @param {number} height
   * @param {() => HTMLElement | undefined} draw returns nothing to leave the room empty
   */
  constructor(key, height, draw) {
    this.key = key;
    this.height = height;
    this.draw = draw;
  }

  mount() {
    const drawn = this.draw();
    this.element = h("div.block", drawn);
    if (!drawn) this.element.style.height = `${this.height}px`;
    return this.element;
  }
}

/** A block of lines. It keeps its room empty until their text has come, and is drawn again when their colours have. */
export class RowBlock extends Block {
  /**
   * @param {Content} content
   * @param {Slice[]} slices
   * @param {boolean} split
   * @param {(change?: () => void) => void} redraw
   */
  constructor(content, slices, split, redraw) {
    const rows = slices.reduce((n, { from, to }) => n + to - from, 0), first = rowOf(slices[0].run, slices[0].from, split);
    super(`${content.key} ${split} ${first.old} ${first.new} ${rows}`, rows * ROW_HEIGHT, () => undefined);
    this.content = content;
    this.slices = slices;
    this.split = split;
    this.redraw = redraw;
  }

  rows() {
    return this.slices.flatMap(({ run, from, to }) => Array.from({ length: to - from }, (_, i) => rowOf(run, from + i, this.split)));
  }

  mount() {
    const element = super.mount();
    element.style.setProperty("--digits", String(this.content.digits));
    this.#fill(element);
    return element;
  }

  /** @param {HTMLElement} element */
  async #fill(element) {
    const { content, split } = this, rows = this.rows(), wanted = () => this.element === element;
    const lines = rows.flatMap((row) => /** @type {[Side, number][]} */ ([
      ["before", row.old >= 0 ? row.old : row.partner ?? -1], ["after", row.new >= 0 ? row.new : row.partner ?? -1],
    ])).filter(([, line]) => line >= 0);
    const show = (/** @type {HTMLElement[]} */ children) => {
      element.style.height = "";
      fill(element, children);
    };
    try {
      const text = content.textOf(lines, wanted);
      const draw = () => show(rows.map((row) => rowElement(row, text, split, this.redraw)));
      if (text.loading) await text.loading.then(() => wanted() && this.redraw(draw));
      else draw();
      if (wanted() && text.colouring()) await text.colouring()?.then(() => wanted() && draw());
    } catch (thrown) {
      const again = button("link", "again", () => this.#fill(element).then(() => this.redraw()), "Try again");
      fill(element, h("p.note.bad", sentence(failureOf(thrown).message), " ", again));
    }
  }

  /** @param {number} count of the rows */
  #rowTops(count) {
    const drawn = this.element?.children ?? [], origin = this.element?.getBoundingClientRect().top ?? 0;
    return Array.from({ length: count }, (_, i) => (drawn.length === count ? drawn[i].getBoundingClientRect().top - origin : i * this.height / count));
  }

  /** @param {number} offset */
  rowAt(offset) {
    const rows = this.rows(), tops = this.#rowTops(rows.length), i = Math.max(0, tops.findLastIndex((top) => top <= offset));
    return { row: rows[i], inRow: offset - tops[i] };
  }

  /**
   * Returns where a row of an earlier layout is, or the first after it. Old lines keep their numbers when the sandbox
   * changes a file, so those are preferred.
   * @param {Row} row
   */
  topOfRow(row) {
    const last = this.slices[this.slices.length - 1].run;
    if (row.old >= 0 ? last.old_to <= row.old : last.new_to <= row.new) return undefined;
    const rows = this.rows(), i = rows.findIndex((other) => (row.old >= 0 ? other.old >= row.old : other.new >= row.new));
    return i < 0 ? undefined : this.#rowTops(rows.length)[i];
  }
}
