// The top of a file's card, which stays in view while its lines are.

import { discard, settle, settleAll } from "../actions.js";
import { attributes, button, checkbox, h } from "../dom.js";
import { canChoose, choose, hasSides, idOf, setViewed } from "../files.js";
import { iconButton } from "../icons.js";
import { fileIcon, fileName, fileTags, lineCounts } from "../labels.js";
import { state } from "../state.js";

/** @import { FileReview } from "../api.js" */
/** @import { Card } from "./card.js" */

/** @param {FileReview} file */
function sides(file) {
  const side = (/** @type {"project" | "sandbox"} */ name, /** @type {boolean} */ deleted) => h(`div.side.${name}`,
    h("span.grow", h("strong", name === "project" ? "− Project" : "+ Sandbox"), deleted && " has no such file"),
    // Commits cannot be taken apart, so their conflicts are settled together.
    file.conflict === "files" ? button("button.small", `keep ${name}`, () => settle(file, name), `Keep the ${name}'s`)
      : button("button.small", `keep ${name}`, () => settleAll(name), `Keep the ${name}'s in all…`));
  return h("div.both-sides", side("project", file.operation === "added"), side("sandbox", file.operation === "deleted"));
}

/** @param {Card} card */
export function cardHeader(card) {
  const { file, open, viewed } = card;
  return [
    h("div.file-title",
      attributes(iconButton("chevron", open ? "Fold (o)" : "Unfold (o)", () => card.toggle()), { "aria-expanded": open }),
      canChoose(file) && checkbox("Choose this file (x)", state.chosen.has(idOf(file)), (on) => choose([file], on)),
      fileIcon(file),
      h("span.file-name", fileName(file), lineCounts([file]), fileTags(file)),
      file.operation === "modified" && !file.binary && iconButton("unfold", "Show all of the file (e)", () => card.showAll()),
      canChoose(file) && iconButton("undo", "Discard these changes… (d)", () => discard([file])),
      h("label.viewed-mark", checkbox("Viewed (v)", viewed, (on) => setViewed(file, on)), h("span.word", "Viewed"))),
    open && hasSides(file) && sides(file),
  ];
}
