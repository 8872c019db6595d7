// The rows of the file tree, worked out from a list of paths.

/** @import { FileReview } from "./api.js" */
/** @typedef {{id: string, name: string, depth: number, files: FileReview[], isFolder: boolean}} TreeRow A folder has all the files below it. */

/**
 * Returns the rows that are not inside a folded folder. A folder that holds only another shares its row, and the files
 * of a branch's commits come under its name.
 * @param {FileReview[]} files in the order of their paths
 * @param {Set<string>} folded the ids of folders
 */
export function treeRows(files, folded) {
  /** @type {TreeRow[]} */
  const rows = [];
  const parts = files.map(({ branch, path }) => (branch ? [`commits for ${branch}`] : []).concat(path.split("/")));
  const inFolder = (/** @type {number} */ i, /** @type {number} */ level, /** @type {string} */ name) => parts[i].length > level + 1 && parts[i][level] === name;

  /** @type {(from: number, to: number, level: number, depth: number) => void} */
  const add = (from, to, level, depth) => {
    for (let i = from, end; i < to; i = end) {
      const own = parts[i];
      end = i + 1;
      if (own.length === level + 1) {
        rows.push({ id: own.join("/"), name: own[level], depth, files: [files[i]], isFolder: false });
        continue;
      }
      while (end < to && inFolder(end, level, own[level])) end++;
      let last = level;
      while (inFolder(i, last + 1, own[last + 1]) && inFolder(end - 1, last + 1, own[last + 1])) last++;
      const id = `${own.slice(0, last + 1).join("/")}/`;
      rows.push({ id, name: own.slice(level, last + 1).join("/"), depth, files: files.slice(i, end), isFolder: true });
      if (!folded.has(id)) add(i, end, last + 1, depth + 1);
    }
  };
  add(0, files.length, 0, 0);
  return rows;
}
