// The content of files, loaded a page at a time. Only the pages that were used last are kept.

import { call } from "../api.js";
import { highlight } from "./highlight.js";
import { queued } from "./queue.js";

/** @import { FileReview, FileVersion, ReviewFileResult, View } from "../api.js" */
/** @import { Colours } from "./highlight.js" */
/** @typedef {"before" | "after"} Side */
/** @typedef {{lines: string[], colours?: Colours, colouring?: Promise<void>, weight: number}} Page Each line has its end. */
/** @typedef {{text: string, end: string, colours?: Colours[number]}} Line The end is empty unless it is unusual for the file. */
/** @typedef {() => boolean} Wanted Reports whether a load that has had to wait is still of use. */

// The cache holds about this many characters. A line counts for more than its own, since it has colours too.
const MAX_WEIGHT = 8 << 20, LINE_WEIGHT = 100;
// A heading is looked for this many lines above a hunk.
const HEADING_REACH = 500;

/** @type {Map<string, Page>} the one that was used longest ago first */
const pages = new Map();
/** @type {Map<string, {done: Promise<Page | undefined>, wanted: Wanted[]}>} */
const loads = new Map();
let weight = 0;

/**
 * @param {string} name
 * @param {string} text
 */
function keep(name, text) {
  const lines = text.split(/(?<=\n)/), page = { lines, weight: text.length + lines.length * LINE_WEIGHT };
  weight += page.weight - (pages.get(name)?.weight ?? 0);
  pages.set(name, page);
  for (const [oldName, old] of pages) {
    if (weight <= MAX_WEIGHT || old === page) break;
    pages.delete(oldName);
    weight -= old.weight;
  }
  return page;
}

/** @param {string} name */
function kept(name) {
  const page = pages.get(name);
  if (page && pages.delete(name)) pages.set(name, page);
  return page;
}

/**
 * Loads how a file changed, or nothing if that is no longer wanted when its turn comes.
 * @param {View} view
 * @param {FileReview} file
 * @param {Wanted} wanted
 */
export async function loadContent(view, file, wanted) {
  const result = await queued(wanted, () => call("file", { ...view, key: file.key }));
  return result && new Content(view, file, result);
}

/** How a file changed. It holds no text, so a card can keep it. */
export class Content {
  /**
   * @param {View} view
   * @param {FileReview} file
   * @param {ReviewFileResult} result
   */
  constructor(view, file, { before, after, changes = [], remark }) {
    this.request = { ...view, key: file.key };
    this.key = file.key;
    this.paths = { before: file.from ?? file.path, after: file.path };
    this.changes = changes;
    this.remark = remark;
    this.before = this.#withoutText("before", before);
    this.after = this.#withoutText("after", after);
    this.digits = String(Math.max(before?.lines ?? 0, after?.lines ?? 0)).length;
  }

  /**
   * @param {Side} side
   * @param {FileVersion | undefined} version
   */
  #withoutText(side, version) {
    if (version?.first_page) keep(`${this.key} ${side} 0`, version.first_page);
    return version && { ...version, first_page: undefined, image: undefined };
  }

  /**
   * @param {Side} side
   * @param {number} line
   */
  #locate(side, line) {
    const starts = this[side]?.page_starts ?? [0], page = starts.findLastIndex((start) => start <= line);
    return { name: `${this.key} ${side} ${page}`, side, page, index: line - starts[page] };
  }

  /**
   * @param {{name: string, side: Side, page: number}} where
   * @param {Wanted} wanted
   */
  #load({ name, side, page }, wanted) {
    const shared = loads.get(name);
    shared?.wanted.push(wanted);
    if (shared) return shared.done;
    const all = [wanted];
    const done = queued(() => all.some((one) => one()), () => call("page", { ...this.request, after: side === "after", page }))
      .then((result) => result && keep(name, result.text)).finally(() => loads.delete(name));
    loads.set(name, { done, wanted: all });
    return done;
  }

  /**
   * Gives access to some lines. If loading is set, they can be read once it is done, unless they were no longer wanted.
   * @param {[Side, number][]} lines
   * @param {Wanted} wanted
   */
  textOf(lines, wanted) {
    const needed = new Map(lines.map(([side, line]) => this.#locate(side, line)).map((where) => [where.name, where]));
    const held = new Map([...needed.keys()].map((name) => [name, kept(name)]));
    const missing = [...needed.values()].filter(({ name }) => !held.get(name));
    return {
      loading: missing.length > 0 ? Promise.all(missing.map(async (where) => held.set(where.name, await this.#load(where, wanted)))) : undefined,

      /** Has the lines coloured, and returns nothing if they are already. */
      colouring: () => {
        const plain = [...needed.values()].flatMap(({ name, side }) => {
          const page = held.get(name);
          if (!page || page.colours) return [];
          return page.colouring ??= highlight(this.paths[side], page.lines.join("")).then((colours) => void (page.colours = colours));
        });
        return plain.length > 0 ? Promise.all(plain) : undefined;
      },

      /** @type {(side: Side, number: number) => Line} */
      line: (side, number) => {
        const { name, index } = this.#locate(side, number), page = held.get(name), whole = page?.lines[index] ?? "";
        const end = whole.endsWith("\r\n") ? "\r\n" : whole.endsWith("\n") ? "\n" : "";
        const usual = end === (this[side]?.crlf ? "\r\n" : "\n");
        return { text: whole.slice(0, whole.length - end.length), end: usual ? "" : { "\r\n": "CRLF", "\n": "LF", "": "no line end" }[end], colours: page?.colours?.[index] };
      },
    };
  }

  /**
   * Finds the nearest line above a new one that starts a definition, by git's rule: it begins with a letter.
   * @param {number} line
   * @param {Wanted} wanted
   */
  async headingAbove(line, wanted) {
    const where = this.#locate("after", line - 1), page = kept(where.name) ?? await this.#load(where, wanted);
    const above = page?.lines.slice(Math.max(0, where.index - HEADING_REACH), where.index + 1);
    return above?.findLast((text) => /^[A-Za-z_$]/.test(text))?.slice(0, 200).trimEnd().replaceAll("\t", " ");
  }
}
