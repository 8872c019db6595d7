// The approvals that wait. They lie below the diff and outside its scrolling, so they are seen wherever the reader is.

import { ask } from "./dialog.js";
import { attributes, button, byId, changeDetector, fill, h } from "./dom.js";
import { clock, count } from "./format.js";
import { icon } from "./icons.js";
import { act } from "./outcome.js";
import { addressOf } from "./route.js";
import { state, update } from "./state.js";
import { multiline, sentence } from "./text.js";

/** @import { Approval } from "./api.js" */

// Approvals that have just moved take no click for this long, as it may have been meant for something else.
const SETTLE_MS = 600;
// A text with more lines or characters than these says how long it is, since its box shows only a part at a time.
const SHORT_LINES = 4, SHORT_LENGTH = 300;
const NAMED_LENGTH = 60;

const dock = byId("approvals");
const changed = changeDetector(), plansChanged = changeDetector();
/** @type {Map<string, HTMLElement>} A card stays as it is, and where it is scrolled to, while others come and go. */
let cards = new Map();
let settling = 0;

/** @type {Record<string, string>} */
const QUESTIONS = {
  exec: "Run this command?", write: "Change this file?", edit: "Change this file?", remove: "Change this file?",
  apply: "Apply these changes to your project?", connect: "Allow this connection?",
};

/** @param {Approval} approval */
function effectOf({ tool, held }) {
  if (tool === "connect") return "Either answer holds for this sandbox and its later forks, until they are removed.";
  if (tool === "apply") return "An approval holds once, for an hour, and only while the changes stay the same. The agent must then ask again.";
  return held ? "An approval holds once." : "An approval holds once, for an hour. The agent must then try again.";
}

/**
 * @param {Approval} approval
 * @param {"approve" | "always" | "deny"} how
 */
async function answer(approval, how) {
  if (dock.classList.contains("settling")) return;
  const { id, sandbox, tool, subject, command, rules = [] } = approval;
  // The message may stay above the next approval, so it says which one it is about.
  const what = `“${subject.length > NAMED_LENGTH ? `${subject.slice(0, NAMED_LENGTH)}…` : subject}”`;
  if (how === "deny") {
    act(sandbox, "deny", { approval: id }, () => ({ text: `Denied ${what}.` }));
    return;
  }
  if (how === "always") {
    const agreed = await ask("Allow this from now on?", { label: "Always allow", kind: "primary" },
      h("p", "This goes in your own configuration, for this project:"), h("pre.box", multiline(rules.join("\n"))));
    if (!agreed) return;
  }
  const next = command ? "A command that still waits for it goes on."
    : tool === "apply" ? "Nothing is written until the agent asks again, and only if the changes are still the same."
      : "It runs when it is tried again.";
  act(sandbox, "approve", { approval: id, always: how === "always" }, () => ({ text: `Approved ${what}. ${next}` }));
}

/**
 * @param {string} text
 * @param {boolean} [hasPatch]
 */
function scrollBox(text, hasPatch) {
  const lines = text.split(/(?<=\n)/);
  const coloured = (/** @type {string} */ line) => h(`span${{ "+": ".good", "-": ".bad", "@": ".faint" }[line[0]] ?? ""}`, multiline(line));
  return [
    attributes(h("pre.box", hasPatch ? lines.map(coloured) : multiline(text)), { tabindex: 0 }),
    !hasPatch && (lines.length > SHORT_LINES || text.length > SHORT_LENGTH) &&
      h("p.warn.small", `That is ${count(lines.length, "line")} and ${count(text.length, "character")}. Read to its end first.`),
  ];
}

/**
 * Says why a person is asked.
 * @param {Approval} approval
 */
function reasons({ tool, subject, parts = [] }) {
  return parts.filter((part) => part.decision === "ask")
    .map(({ text, reason }) => [text === subject || text === tool ? sentence(reason) : [h("code", text), `: ${reason}.`], " "]);
}

/**
 * Says whether an apply that waits would write the diff on the screen. Without that, an agent could ask for one change,
 * show another, and go back to the first.
 * @param {Approval} approval
 * @param {HTMLElement} element its card
 */
function compareWithScreen({ sandbox, plan }, element) {
  const { route, review } = state, line = /** @type {HTMLElement} */ (element.querySelector(".compared"));
  const isShown = route.sandbox === sandbox && !route.step && !route.against;
  const verdict = !isShown ? "elsewhere" : !review ? "" : review.plan === plan ? "same" : "other";
  if (line.dataset.verdict === verdict) return;
  line.dataset.verdict = verdict;
  fill(line,
    verdict === "elsewhere" && attributes(h("a", `Compare it with the unapplied changes of ${sandbox}`), { href: addressOf({ sandbox }) }),
    verdict === "same" && h("span.good", icon("check"), " This is exactly the diff above."),
    verdict === "other" && h("strong.bad", icon("warning"),
      " This is not the diff above. The sandbox or the project has changed since, or it asks for only a part. Read its own patch."));
  element.querySelector("details")?.toggleAttribute("open", verdict === "other");
  settle();
}

/** @param {Approval} approval */
function card(approval) {
  const { id, sandbox, tool, client, question, subject, command, detail, plan, rules } = approval;
  const element = h("article.approval",
    h("header",
      h("div.grow", h("h3", question ?? QUESTIONS[tool] ?? `Allow this call of ${tool}?`),
        h("span.facts", h("span", "in ", h("strong", sandbox)), client && h("span", `from ${client.replace(/^mcp:/, "")}`), h("span", `expires ${clock(approval.expires_at)}`))),
      h("div.row",
        button("button.primary", `approve ${id}`, () => answer(approval, "approve"), "Approve"),
        button("button", `deny ${id}`, () => answer(approval, "deny"), "Deny"),
        rules && button("button", `always ${id}`, () => answer(approval, "always"), "Always allow…"))),
    scrollBox(subject),
    command && h("p", "For the command ", h("code", command)),
    plan && h("p.small.compared"),
    detail && (plan ? h("details", h("summary", "Its commits, files and patch"), scrollBox(detail, true)) : scrollBox(detail, tool === "restore")),
    h("p.faint.small", reasons(approval), effectOf(approval)));
  return attributes(element, { tabindex: -1 });
}

/** @param {Approval} approval */
const nameOf = (approval) => `${approval.id} ${approval.command}`;

export function drawApprovals() {
  drawDock();
  if (!plansChanged(state.approvals, state.route, state.review)) return;
  for (const approval of state.approvals) {
    const element = cards.get(nameOf(approval));
    if (approval.plan && element) compareWithScreen(approval, element);
  }
}

function drawDock() {
  const { approvals } = state;
  if (approvals.some((approval) => !cards.has(nameOf(approval)))) state.approvalsFolded = false;
  const folded = state.approvalsFolded;
  if (!changed(approvals, folded)) return;

  const before = cards;
  cards = new Map(approvals.map((approval) => [nameOf(approval), before.get(nameOf(approval)) ?? card(approval)]));
  for (const [name, element] of before) {
    if (cards.has(name)) continue;
    if (element.contains(document.activeElement)) byId("changes").focus();
    element.remove();
  }
  dock.append(...[...cards.values()].filter((element) => !element.isConnected));
  dock.hidden = folded || approvals.length === 0;
  fill(byId("waiting"), approvals.length > 0 && attributes(
    button("waiting", "waiting", () => update({ approvalsFolded: !folded }), icon("warning"), count(approvals.length, "approval"), h("span.word", " waiting")),
    { "aria-expanded": !folded, "aria-controls": "approvals" }));
  document.title = `${approvals.length > 0 ? `(${approvals.length}) ` : ""}sandbox-mcp`;
  settle();
}

function settle() {
  dock.classList.add("settling");
  clearTimeout(settling);
  settling = setTimeout(() => dock.classList.remove("settling"), SETTLE_MS);
}

/** Moves the keyboard to the first approval itself, so that no answer is a single key away. From there it folds them away. */
export function toggleApprovals() {
  const isThere = dock.contains(document.activeElement);
  update({ approvalsFolded: isThere });
  (isThere ? byId("changes") : dock.querySelector("article"))?.focus();
}
