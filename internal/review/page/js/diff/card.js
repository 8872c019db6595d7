// One file of the diff. It loads its lines when it first comes near the screen.

import { failureOf } from "../api.js";
import { attributes, button, fill, h } from "../dom.js";
import { hasSides, isViewed } from "../files.js";
import { sentence } from "../text.js";
import { Block, RowBlock, ROW_HEIGHT } from "./blocks.js";
import { cardHeader } from "./cardheader.js";
import { loadContent } from "./content.js";
import { blocksOf } from "./layout.js";
import { itemAt, showWindow, topOf, unmount } from "./window.js";

/** @import { FileReview, View } from "../api.js" */
/** @import { Content } from "./content.js" */
/** @import { Revealed, Row } from "./hunks.js" */
/**
 * A place in a card: how far it is from the card's top, and if it lies in a block, from that block's top and from the
 * top of a row. The first of these that still exists is used to find it again.
 * @typedef {{offset: number, block?: Block, inBlock?: number, row?: Row, inRow?: number}} Spot
 */

// These are only first guesses, until a card is measured.
const HEADER_HEIGHT = 42, FRAME_HEIGHT = 17, CONTEXT_ROWS = 8;
// A file with more changed lines starts folded, since a browser cannot scroll through many of those.
const MAX_UNFOLDED = 100_000;

export class Card {
  /** @type {HTMLElement | undefined} */ element;
  /** @type {Content | undefined} */ content;
  /** @type {Block[]} */ blocks = [];
  /** @type {Revealed} */ revealed = new Map();
  /** @type {{header: HTMLElement, body: HTMLElement} | undefined} */ #parts;
  #headerHeight = HEADER_HEIGHT;
  #loading = "";
  split = false;

  /**
   * @param {View} view
   * @param {FileReview} file
   * @param {(change?: () => void) => void} redraw makes a change that alters heights
   */
  constructor(view, file, redraw) {
    this.view = view;
    this.file = file;
    this.redraw = redraw;
    this.viewed = isViewed(file);
    this.open = !this.viewed && file.added + file.deleted <= MAX_UNFOLDED;
    this.height = 0;
    this.#setBlocks([this.#placeholder((file.added + file.deleted + (file.operation === "modified" ? CONTEXT_ROWS : 0)) * ROW_HEIGHT)]);
  }

  /** @param {number} height */
  #placeholder(height) {
    return new Block("placeholder", Math.max(height, 2 * ROW_HEIGHT), () => undefined);
  }

  /** @param {Block[]} blocks those with the key of an old one keep its height and element */
  #setBlocks(blocks) {
    const old = new Map(this.blocks.map((block) => [block.key, block]));
    this.blocks = blocks.map((block) => old.get(block.key) ?? block);
    for (const { key } of blocks) old.delete(key);
    old.forEach(unmount);
    this.#sum();
  }

  #sum() {
    this.height = this.#headerHeight + FRAME_HEIGHT + (this.open ? topOf(this.blocks) : 0);
  }

  layOut() {
    if (this.content) this.#setBlocks(blocksOf(this, this.content));
  }

  /**
   * Takes the file as a newer review lists it. Old lines on the screen stay until the new ones are there.
   * @param {FileReview} file
   */
  setFile(file) {
    if (file.key !== this.file.key) {
      this.content = undefined;
      if (!this.element) this.#setBlocks([this.#placeholder(topOf(this.blocks))]);
    }
    this.file = file;
    return this;
  }

  /** @param {boolean} split */
  setSplit(split) {
    if (split === this.split) return;
    this.split = split;
    this.layOut();
  }

  /** Folds a file that has been marked as viewed, and unfolds one that no longer is. */
  followMarks() {
    if (this.viewed !== isViewed(this.file)) {
      this.viewed = !this.viewed;
      this.open = !this.viewed;
      this.#sum();
    }
    this.#drawHeader();
  }

  toggle() {
    this.redraw(() => {
      this.open = !this.open;
      this.#sum();
      this.#drawHeader();
    });
  }

  /**
   * Shows more of the unchanged lines.
   * @param {(revealed: Revealed) => void} change
   */
  reveal(change) {
    this.redraw(() => {
      change(this.revealed);
      this.layOut();
    });
  }

  showAll() {
    if (!this.open) this.toggle();
    this.reveal((revealed) => revealed.set("all", { head: Infinity, tail: 0 }));
  }

  mount() {
    this.#parts = { header: h("header"), body: h("div.file-body") };
    this.element = attributes(h("section.file", h("div.frame", this.#parts.header, this.#parts.body)), { tabindex: -1, "aria-label": this.file.path });
    this.#drawHeader();
    return this.element;
  }

  release() {
    this.blocks.forEach(unmount);
    this.#parts = undefined;
  }

  #drawHeader() {
    if (!this.element || !this.#parts) return;
    this.element.classList.toggle("open", this.open);
    this.element.classList.toggle("sides", hasSides(this.file));
    fill(this.#parts.header, cardHeader(this));
  }

  /**
   * @param {number} from
   * @param {number} to
   */
  showBlocks(from, to) {
    if (!this.#parts) return;
    showWindow(this.#parts.body, this.blocks, this.open ? from - this.#headerHeight : Infinity, to - this.#headerHeight);
    this.#parts.body.classList.toggle("outdated", !this.content);
    if (this.open && !this.content && this.#loading !== this.file.key) this.#load();
  }

  async #load() {
    const { key } = this.file;
    this.#loading = key;
    try {
      const content = await loadContent(this.view, this.file, () => this.element !== undefined);
      if (key !== this.file.key) return;
      this.#loading = "";
      this.redraw(() => {
        this.content = content;
        this.layOut();
      });
    } catch (thrown) {
      const { message } = failureOf(thrown);
      const again = () => this.redraw(() => void (this.#loading = ""));
      const note = () => h("p.note.bad", sentence(message), " ", button("link", "again", again, "Try again"));
      if (key === this.file.key) this.redraw(() => this.#setBlocks([new Block(message, 2 * ROW_HEIGHT, note)]));
    }
  }

  /** Takes the heights from the page, and reports whether the card's has changed. */
  measure() {
    const before = this.height;
    this.#headerHeight = this.#parts?.header.getBoundingClientRect().height ?? this.#headerHeight;
    for (const block of this.blocks) {
      if (block.element) block.height = block.element.getBoundingClientRect().height;
    }
    this.#sum();
    return this.height !== before;
  }

  /**
   * @param {number} offset
   * @returns {Spot}
   */
  spotAt(offset) {
    // The header sticks to the top of the screen, so the first line that can be read is the one below it.
    if (!this.open || offset <= 0) return { offset };
    const [block, inBlock] = itemAt(this.blocks, offset);
    return { offset, block, inBlock, ...(block instanceof RowBlock && block.rowAt(inBlock)) };
  }

  /** @param {Spot} spot */
  offsetOf({ offset, block, inBlock = 0, row, inRow = 0 }) {
    if (!this.open) return offset < this.height ? offset : 0;
    if (block && this.blocks.includes(block)) return topOf(this.blocks, block) + inBlock;
    for (const other of this.blocks) {
      const top = row && other instanceof RowBlock ? other.topOfRow(row) : undefined;
      if (top !== undefined) return topOf(this.blocks, other) + top + inRow;
    }
    return Math.min(offset, this.height - this.#headerHeight - FRAME_HEIGHT);
  }

  /** @returns {Spot[]} where each hunk starts. The first is in view from the top of the card. */
  hunks() {
    const gaps = this.open ? this.blocks.filter((block, i) => block.startsHunk && i > 0) : [];
    return [{ offset: 0 }, ...gaps.map((block) => ({ offset: 0, block }))];
  }
}
