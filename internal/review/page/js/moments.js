// A moment of the timeline in words.

import { h } from "./dom.js";
import { clock, duration } from "./format.js";

/** @import { Entry, Moment } from "./api.js" */
/** @import { IconName } from "./icons.js" */

/** @param {Moment} moment */
export function titleOf({ entry, checkpoint, undoes }) {
  if (entry) return entry.tool === "exec" ? entry.subject : `${entry.tool}: ${entry.subject}`;
  return checkpoint ? checkpoint.summary || checkpoint.reason : `undo of the apply ${undoes}`;
}

/** @type {Record<string, IconName>} */
const REASON_ICONS = { apply: "apply", pull: "pull", "auto-pull": "pull", restore: "undo", named: "tag", initial: "commit", "fork-root": "branch", setup: "command" };

/**
 * @param {Moment} moment
 * @returns {{name: IconName, tone: "good" | "bad" | "accent" | "plain"}}
 */
export function iconOf({ entry, checkpoint }) {
  if (!entry) return { name: checkpoint ? REASON_ICONS[checkpoint.reason] ?? "edit" : "undo", tone: checkpoint?.reason === "apply" ? "accent" : "plain" };
  if (entry.decision === "deny" || entry.decision === "denied") return { name: "refused", tone: "bad" };
  if (entry.decision === "approved" && entry.kind === "approval") return { name: "check", tone: "good" };
  return { name: "command", tone: entry.exit_code ? "bad" : "plain" };
}

/** @param {Entry} entry */
function outcomeOf(entry) {
  if (entry.exit_code !== undefined) {
    return [h(entry.exit_code ? "span.bad" : "span.good", `exit ${entry.exit_code}`), entry.duration_ms && h("span.duration", duration(entry.duration_ms))];
  }
  switch (entry.decision) {
    case "deny": return h("span.bad", "refused");
    case "denied": return h("span.bad", "denied");
    case "approved": return h("span.good", "approved");
    default: return h("span", entry.kind !== "command" ? "on the host" : entry.detail?.startsWith("goes on") ? "left running" : "failed");
  }
}

/** @param {Moment} moment */
export function factsOf({ time, entry, checkpoint, undone }) {
  return h("span.facts",
    h("span", clock(time)), entry && outcomeOf(entry), undone && h("span.tag", "undone"), checkpoint?.label && h("span.tag", checkpoint.label),
    checkpoint && h("code.id", checkpoint.id));
}
