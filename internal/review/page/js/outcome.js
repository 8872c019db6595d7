// Runs one action at a time, and tells what came of it until the next one, or until that is dismissed.

import { call, failureOf } from "./api.js";
import { button, byId, fill, h } from "./dom.js";
import { icon, iconButton } from "./icons.js";
import { refresh } from "./sync.js";
import { sentence } from "./text.js";

/** @import { ActionResult, Actions } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @typedef {{text: string, undo?: () => void, failed?: boolean}} Outcome */

/**
 * @template {keyof Actions} Name
 * @param {string} sandbox that the action is about, which the message names
 * @param {Name} operation
 * @param {Actions[Name][0]} request
 * @param {(result: ActionResult) => Outcome} describe
 */
export async function act(sandbox, operation, request, describe) {
  if (document.body.classList.contains("busy")) return;
  document.body.classList.add("busy");
  try {
    const result = /** @type {ActionResult} */ (await call(operation, /** @type {never} */ (request)));
    const { text, undo, failed } = describe(result);
    tell(failed ? "bad" : "good", sandbox, text, result.notices, undo);
  } catch (thrown) {
    const { approval, message, notices } = failureOf(thrown);
    if (approval) tell("warn", sandbox, "This needs your approval below. Give it, and then do this again.");
    else tell("bad", sandbox, sentence(message), notices);
  } finally {
    document.body.classList.remove("busy");
    refresh();
  }
}

/**
 * @param {"good" | "warn" | "bad"} kind
 * @param {string} sandbox
 * @param {Child} text
 * @param {string[]} [notices]
 * @param {() => void} [undo]
 */
function tell(kind, sandbox, text, notices = [], undo) {
  fill(byId("outcome"), h(`div.toast.${kind}`,
    icon(kind === "good" ? "check" : "warning"),
    h("div.toast-text", h("p", h("strong", sandbox), ": ", text), notices.map((line) => h("p.faint", sentence(line)))),
    undo && button("button.small", "undo", undo, "Undo"),
    iconButton("close", "Dismiss (Escape)", dismissOutcome)));
}

export function dismissOutcome() {
  fill(byId("outcome"));
}

/** Moves the keyboard to the Undo button, so that an undo is not a single key away. */
export function focusUndo() {
  /** @type {HTMLElement | null} */ (byId("outcome").querySelector('[data-key="undo"]'))?.focus();
}
