// The icon, name, tags and counts of a changed file, as the tree, the cards and the questions all show them.

import { attributes, h } from "./dom.js";
import { idOf } from "./files.js";
import { count, number } from "./format.js";
import { icon } from "./icons.js";
import { state } from "./state.js";

/** @import { FileReview } from "./api.js" */

const LISTED_FOLDERS = 200;

/** @param {FileReview} file */
export function fileIcon(file) {
  const kind = file.from ? "renamed" : file.operation;
  const label = file.conflict ? "conflict" : kind;
  return attributes(h(`span.status.${label}`, icon(file.conflict ? "warning" : kind)), { role: "img", "aria-label": label, title: label });
}

/** @param {FileReview} file */
export function fileName({ path, from }) {
  const name = path.lastIndexOf("/") + 1;
  return h("span.path", from && h("span.faint", h("bdi", from), " → "), h("bdi", h("span.faint", path.slice(0, name)), path.slice(name)));
}

/** @param {FileReview} file */
export function fileTags(file) {
  return [
    file.conflict && h("span.tag.bad", file.conflict === "held" ? "held back" : "conflict"),
    file.steers && h("span.tag.warn", "runs on your machine"),
    state.updated.has(idOf(file)) && h("span.tag.warn", "changed while shown"),
    file.mark && h("span.tag", `${file.mark} in the project`),
    file.branch && h("span.tag", "in the commits for ", file.branch),
    file.remark && h("span.tag", file.remark),
  ];
}

/** @param {string[] | undefined} folders what happens to folders, which no file's card shows */
export const folderChanges = (folders) => folders && h("section.box.folders",
  h("h3", icon("folder"), `${count(folders.length, "folder")} changed`),
  h("ul", folders.slice(0, LISTED_FOLDERS).map((line) => h("li", line)),
    folders.length > LISTED_FOLDERS && h("li.faint", `and ${count(folders.length - LISTED_FOLDERS, "more folder")}`)));

/** @param {FileReview[]} files */
export function lineCounts(files) {
  const added = files.reduce((n, file) => n + file.added, 0), deleted = files.reduce((n, file) => n + file.deleted, 0);
  if (files.length === 1 && files[0].binary) return h("span.counts.faint", "binary");
  return h("span.counts", added > 0 && h("span.good", `+${number(added)}`), deleted > 0 && h("span.bad", `−${number(deleted)}`));
}
