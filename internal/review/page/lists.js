// The lists: sandboxes, the timeline and approvals.

// A list shows this much of a command. Choosing it shows all.
const TITLE_LENGTH = 200;
// Approvals that have just moved take no click for this long, as it may have been meant for something else.
const SETTLE_MS = 600;

// item makes an entry of a list. Tab stops only at the current one, and the arrow keys reach the others.
function item(classes, key, current, onclick, ...children) {
  const element = button(`item${classes}`, key, onclick, children);
  element.tabIndex = current ? 0 : -1;
  if (current) element.setAttribute("aria-current", "true");
  return h("li", element);
}

function moveInList(event) {
  const items = [...event.currentTarget.querySelectorAll(".item")];
  const at = items.indexOf(document.activeElement);
  const to = items[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: items.length - 1 }[event.key]];
  if (to && !event.altKey && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    to.focus();
    to.click();
  }
}

function drawSandboxes() {
  if (!changed("sandboxes", state.sandboxes, state.sandbox)) return;
  fill(byId("sandboxes"), state.sandboxes.map((box) =>
    item("", box.name, box.name === state.sandbox, () => chooseSandbox(box.name),
      h("span.row",
        h("strong.title.grow", box.name),
        box.unisolated ? h("span.tag.warn", "no isolation") : h("span.faint", box.provider),
        h(`span.dot.faint${box.status === "running" ? ".good" : ""}`, box.status)),
      box.processes > 0 && h("span.faint", `${box.processes} running in the background`))));
}

const keyOf = ({ entry, checkpoint }) => (entry ? `entry ${entry.seq}` : `checkpoint ${checkpoint.id}`);

function titleOf({ entry, checkpoint }) {
  if (!entry) return checkpoint.summary || checkpoint.reason;
  return entry.kind === "command" ? `$ ${entry.subject}` : `${entry.tool}: ${entry.subject}`;
}

function outcomeOf(entry) {
  if (entry.exit_code !== undefined) {
    return [h(entry.exit_code ? "span.bad" : "span.good", `exit ${entry.exit_code}`), entry.duration_ms && h("span", duration(entry.duration_ms))];
  }
  switch (entry.decision) {
    case "deny": return h("span.bad", "refused");
    case "denied": return h("span.bad", "denied");
    case "approved": return h("span.good", "approved");
    default: return h("span", entry.kind === "command" ? "no exit code" : "on the host");
  }
}

function factsOf({ time, entry, checkpoint }) {
  return h("span.row.faint", h("span", clock(time)), entry && outcomeOf(entry), checkpoint?.label && h("span.tag", checkpoint.label));
}

function drawTimeline() {
  const { moments = [], truncated } = state.timeline;
  const chosen = state.view.moment && keyOf(state.view.moment);
  if (!changed("timeline", state.sandbox, state.timeline.version, chosen)) return;
  const listed = moments.some((moment) => keyOf(moment) === chosen);
  const unapplied = item(".moment", "unapplied", !chosen, () => chooseMoment(null), h("strong.title", "Unapplied changes"));
  unapplied.firstChild.tabIndex = listed ? -1 : 0;
  fill(byId("timeline"), state.sandbox && [
    unapplied,
    moments.map((moment) =>
      item(moment.checkpoint ? ".moment.saved" : ".moment", keyOf(moment), keyOf(moment) === chosen, () => chooseMoment(moment),
        h("code.title", titleOf(moment).slice(0, TITLE_LENGTH)), factsOf(moment))),
    truncated && h("li.empty", button("button", "older", showOlder, "Show older")),
  ]);
}

function approvalCard(approval) {
  const answer = (name, label, operation, always) => button(name, `${label} ${approval.id}`, () => {
    if (!byId("approvals").classList.contains("settling")) settle(approval, operation, always);
  }, label);
  const hasPatch = approval.tool === "apply" || approval.tool === "restore";
  const asking = (approval.parts ?? []).filter((part) => part.decision === "ask");
  return h("article.card.approval.stack",
    h("div.row",
      h("h3.grow", `${approval.tool} in ${approval.sandbox}`),
      h("span.faint", approval.client && `from ${approval.client} · `, `expires ${clock(approval.expires_at)}`)),
    approval.question && h("p", approval.question),
    h("pre.card", block(approval.subject)),
    approval.command && h("p", "For the command ", h("code", approval.command)),
    approval.detail && h("pre.card", hasPatch ? colouredText(approval.detail) : block(approval.detail)),
    h("ul.faint", asking.map((part) => h("li", h("code", part.text), ` ${part.reason}`))),
    h("div.row",
      answer("button.primary", "Approve", "approve", false),
      answer("button", "Deny", "deny", false),
      approval.rules && answer("button", "Always allow…", "approve", true)));
}

let settling;
function drawApprovals() {
  const { approvals } = state;
  if (!changed("approvals", approvals.map((approval) => [approval.id, approval.command]))) return;
  const list = byId("approvals");
  fill(list, approvals.map(approvalCard));
  byId("waiting").hidden = approvals.length === 0;
  fill(byId("waiting-title"), `${count(approvals.length, "approval")} waiting`);
  document.title = `${approvals.length ? `(${approvals.length}) ` : ""}sandbox-mcp`;
  list.classList.add("settling");
  clearTimeout(settling);
  settling = setTimeout(() => list.classList.remove("settling"), SETTLE_MS);
}

