// The question that comes before an action.

import { attributes, button, byId, fill, h } from "./dom.js";

/** @import { Child } from "./dom.js" */

/**
 * Resolves to whether the person agreed. The focus starts on Cancel, so that a held key agrees to nothing.
 * @param {string} title
 * @param {{label: string, kind: "primary" | "danger"} | undefined} agree without it, the dialog only informs
 * @param {Child[]} body
 * @returns {Promise<boolean>}
 */
export function ask(title, agree, ...body) {
  const dialog = /** @type {HTMLDialogElement} */ (byId("question"));
  const cancel = button("button", "cancel", () => dialog.close(""), agree ? "Cancel" : "Close");
  // Only one action runs at a time, so the question stays open until its own can.
  const confirm = () => document.body.classList.contains("busy") || dialog.close("yes");
  fill(dialog,
    attributes(h("h2", title), { id: "question-title" }),
    h("div.stack.dialog-body", body),
    h("div.row.dialog-buttons", cancel, agree && button(`button.${agree.kind}`, "agree", confirm, agree.label)));
  dialog.returnValue = "";
  dialog.showModal();
  cancel.focus();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}
