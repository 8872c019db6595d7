// The page's state, how it is kept up to date, and what its buttons do.

const POLL_MS = 1000;
// A hidden tab only keeps the count of approvals in its title.
const HIDDEN_POLL_MS = 5000;
const MOMENTS = 100;

// A view is what the right side shows: one moment, or with none the unapplied changes.
const newView = (moment) => ({ moment, review: null, failure: null, unfolded: new Map(), updated: new Set() });

const state = {
  sandboxes: [], notices: [], listed: false, approvals: [],
  sandbox: location.hash.slice(1), timeline: {}, limit: MOMENTS, view: newView(null),
};

// call throws the server's failure object, or one like it. Every answer is drawn, so it waits for a press to end.
async function call(operation, request = {}) {
  const headers = { Authorization: `Bearer ${new URLSearchParams(location.search).get("token")}` };
  let response, body;
  try {
    response = await fetch(`/api/${operation}`, { method: "POST", headers, body: JSON.stringify(request) });
    body = await response.json();
  } catch {
    throw { code: "disconnected", message: "The server is gone, or has a new token. Run `sandbox-mcp ui` and open the address that it prints." };
  }
  await unpressed();
  if (!response.ok) throw body;
  return body;
}

async function loadSandboxes() {
  const { sandboxes, notices = [], project, first } = await call("sandboxes");
  Object.assign(state, { sandboxes, notices, listed: true });
  fill(byId("project"), project.split("/").pop());
  byId("project").title = project;
  const names = sandboxes.map((box) => box.name);
  if (!names.includes(state.sandbox)) switchTo(names.includes(first) ? first : names[0] ?? "");
  drawSandboxes();
}

async function loadTimeline() {
  const { sandbox, limit, timeline: known } = state;
  const timeline = await call("timeline", { sandbox, limit, known: known.version });
  if (sandbox !== state.sandbox) return;
  if (timeline.version !== known.version) state.timeline = timeline;
  drawTimeline();
  const { moment, review, failure } = state.view;
  if (failure || (!moment && review?.checkpoint !== timeline.head)) await loadReview(state.view);
}

async function loadReview(view) {
  try {
    const review = await call("review", { sandbox: state.sandbox, checkpoint: view.moment?.checkpoint.id });
    noteUpdates(view, review);
    Object.assign(view, { review, failure: null });
  } catch (failure) {
    Object.assign(view, { review: null, failure });
  }
  drawDetail();
}

async function load() {
  let failure;
  try {
    state.approvals = await call("approvals");
    drawApprovals();
    if (document.hidden) return;
    await loadSandboxes();
    if (state.sandbox) await loadTimeline();
  } catch (caught) {
    if (caught.code !== "not_found") failure = caught; // A removed sandbox leaves with the next list.
  }
  drawLink(failure);
  drawTimeline();
  drawDetail();
}

// refresh loads now, or straight after the load that is under way, so that no answer overtakes a newer one.
let wake = () => {}, wanted = false;
function refresh() {
  wanted = true;
  wake();
}

async function poll() {
  for (;;) {
    wanted = false;
    await load();
    if (wanted) continue;
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
    });
  }
}

function switchTo(sandbox) {
  Object.assign(state, { sandbox, timeline: {}, limit: MOMENTS, view: newView(null) });
  history.replaceState(null, "", `#${sandbox}`);
}

function chooseSandbox(name) {
  switchTo(name);
  drawSandboxes();
  chooseMoment(null);
}

function chooseMoment(moment) {
  state.view = newView(moment);
  drawTimeline();
  drawDetail();
  byId("detail").scrollIntoView({ block: "nearest" });
  if (moment?.checkpoint) loadReview(state.view);
  else refresh();
}

function showOlder() {
  state.limit *= 2;
  refresh();
}

function drawLink(failure) {
  const notices = [...state.notices, ...(state.sandboxes.find((box) => box.name === state.sandbox)?.notices ?? [])];
  if (!changed("link", failure?.message, notices)) return;
  fill(byId("link"), failure ? h("span.dot.bad", "not updating") : h("span.dot.good", "live"));
  fill(byId("trouble"), failure ? banner("bad", failureText(failure)) : notices.length > 0 && banner("warn", notices.map((line) => h("p", line))));
}

let shownView;
function drawDetail() {
  const { view } = state;
  if (!changed("detail", state.listed, state.sandbox, view.review?.checkpoint, view.review?.plan, view.failure) && view === shownView) return;
  shownView = view;
  fill(byId("detail"), !state.sandbox
    ? h("p.empty", state.listed && "This project has no sandbox yet. One appears here when an agent first uses it.")
    : h("div.stack", view.moment ? momentDetail(view) : unappliedDetail(view)));
}

function unappliedDetail(view) {
  const { review } = view;
  return [
    h("div.row", h("h2", "Unapplied changes"), review && diffTotals(review), h("span.grow"),
      button("button", "capture", capture, "Look for newer changes"),
      review?.can_apply && (review.count > 0 || review.branches) && button("button.primary", "apply", () => apply(view), "Apply…")),
    review?.refusal && h("p.caution", block(review.refusal)),
    review && planFacts(review),
    diffBody(view, "The newest checkpoint has nothing that is not applied."),
  ];
}

// planFacts lists what an apply does beside writing files, the surprising first.
function planFacts({ surprises = [], branches = [], notices = [] }) {
  return [
    surprises.map((line) => h("p.caution", block(line))),
    branches.map(({ summary, commits = [], commit_count: n = 0 }) => [
      h("p", block(summary)),
      h("ul", commits.map((commit) => h("li", h("code", commit.id.slice(0, 10)), " ", block(commit.subject))),
        n > commits.length && h("li.faint", `and ${count(n - commits.length, "older commit")}`)),
    ]),
    notices.map((line) => h("p.faint", block(line))),
  ];
}

function momentDetail(view) {
  const { entry, checkpoint } = view.moment;
  return [
    h("div.row", h("h2", checkpoint ? `Checkpoint ${checkpoint.id}` : entry.tool), factsOf(view.moment),
      view.review && diffTotals(view.review), h("span.grow"),
      checkpoint && button("button", "restore", () => restore(view.moment), "Restore…")),
    h("pre.card", block(titleOf(view.moment))),
    [entry?.detail, checkpoint?.note].map((text) => text && h("pre.card", block(text))),
    checkpoint && diffBody(view, "No file changed here, apart from ignored ones and git's own."),
  ];
}

function banner(kind, body, ...buttons) {
  return h(`div.banner.row.${kind}`, h("div.stack.grow", body), buttons);
}

function failureText({ code = "error", message, conflicts, approval, notices = [] }) {
  if (approval) return h("p", "This needs your approval below. Give it, and then do this again.");
  return [
    h("p", h("strong", `${code[0].toUpperCase()}${code.slice(1).replaceAll("_", " ")}: `), h("span", block(message))),
    conflicts && h("ul", conflicts.map((path) => h("li", h("code", path)))),
    notices.map((line) => h("p.faint", line)),
  ];
}

// act runs one action at a time. What came of it stays on the screen until the next, or until dismissed.
async function act(operation, request, describe) {
  if (document.body.classList.contains("busy")) return;
  document.body.classList.add("busy");
  const tell = (kind, body) => fill(byId("outcome"), banner(kind, body, button("button", "dismiss", () => fill(byId("outcome")), "Dismiss")));
  try {
    const result = await call(operation, request);
    tell("good", [h("p", describe(result)), result.notices?.map((line) => h("p.faint", line))]);
  } catch (failure) {
    tell(failure.approval ? "warn" : "bad", failureText(failure));
  }
  document.body.classList.remove("busy");
  refresh();
}

async function settle(approval, operation, always) {
  const rules = always && h("ul", approval.rules.map((rule) => h("li", h("code", rule))));
  if (always && !await ask("Allow this from now on?", "Always allow", h("p", "This goes in your own configuration, for this project:"), rules)) return;
  act(operation, { approval: approval.id, always }, () => (operation === "deny" ? "Denied." : approval.command ? "Approved. A command that still waits for it goes on." : "Approved. It runs when it is tried again."));
}

function capture() {
  act("capture", { sandbox: state.sandbox }, ({ checkpoint }) => (checkpoint ? `Saved newer changes as ${checkpoint}.` : "Nothing is newer than the last checkpoint."));
}

async function restore(moment) {
  const request = { sandbox: state.sandbox, checkpoint: moment.checkpoint.id };
  const agreed = await ask(`Restore ${request.sandbox} to ${request.checkpoint}?`, "Restore", h("pre.card", block(titleOf(moment))),
    h("p", "The workspace goes back to how it was just after this. Its present state is saved first."));
  if (agreed) act("restore", request, ({ changed_count: n = 0, undo }) => `Restored: ${count(n, "file")} changed. The state before is checkpoint ${undo}.`);
}

// apply takes the plan before it asks, so that a diff which arrives meanwhile is not the one written.
async function apply(view) {
  const { review } = view;
  const request = { sandbox: state.sandbox, plan: review.plan };
  const partial = review.count > review.files.length || review.files.some((file) => file.cut);
  const agreed = await ask(`Apply ${count(review.count, "file")} to the project?`, "Apply", planFacts(review),
    h("ul", review.files.map((file) => h("li.row", h("code.grow", file.path), fileTags(file, view)))),
    partial && h("p.caution", "This page does not show all of this diff, and all of it will be written."),
    review.steering && h("p.caution", "These run or steer programs on your machine: ", h("code", review.steering.join(", "))),
    h("p.faint", "Your own edits are merged, never overwritten. ", h("code", "sandbox-mcp apply --undo"), " takes it back."));
  if (!agreed) return;
  await act("apply", request, ({ changed_count: n = 0, branches = [] }) => `Applied ${[count(n, "change") + " to the project", ...branches.map((b) => b.summary)].join(", and ")}.`);
  await loadReview(view); // A change in the project alters the plan, and adds no checkpoint.
}

byId("sandboxes").onkeydown = byId("timeline").onkeydown = moveInList;
document.onvisibilitychange = refresh;
poll();
