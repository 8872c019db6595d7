// The server's operations. Each type mirrors the Go struct of the same name in package service or review.

/**
 * @typedef {{sandbox: string, checkpoint?: string, against?: string}} View
 * @typedef {{code: string, message: string, approval?: string, conflicts?: string[], notices?: string[]}} Failure
 * @typedef {{name: string, status: string, provider: string, processes: number, unisolated?: boolean, notices?: string[]}} Sandbox
 * @typedef {{key: string, path: string}} ChosenFile
 * @typedef {{name: string, summary: string, commits?: {id: string, subject: string}[], commit_count?: number}} BranchMoved
 * @typedef {{changed_count?: number, checkpoint?: string, undo?: string, conflicts?: string[], branches?: BranchMoved[], notices?: string[]}} ActionResult
 *
 * @typedef {{
 *   key: string, path: string, operation: "added" | "modified" | "deleted", from?: string, branch?: string, mark?: string,
 *   conflict?: "files" | "commits" | "held", steers?: boolean, remark?: string, added: number, deleted: number, binary?: boolean,
 * }} FileReview
 * @typedef {{
 *   version: string, checkpoint?: string, files?: FileReview[], branches?: BranchMoved[], folders?: string[], can_apply?: boolean, plan?: string,
 *   refusal?: string, surprises?: string[], branch?: string, project_moved?: boolean, notices?: string[],
 * }} ReviewResult
 * @typedef {{old_from: number, old_to: number, new_from: number, new_to: number}} LineChange
 * @typedef {{size: number, lines: number, page_starts?: number[], first_page?: string, crlf?: boolean, image?: string, media_type?: string}} FileVersion
 * @typedef {{before?: FileVersion, after?: FileVersion, changes?: LineChange[], remark?: string}} ReviewFileResult
 *
 * @typedef {{
 *   seq: number, kind: string, client?: string, tool?: string, subject: string, decision?: string, detail?: string,
 *   exit_code?: number, duration_ms?: number,
 * }} Entry
 * @typedef {{id: string, parent?: string, label?: string, reason: string, summary?: string, note?: string}} Checkpoint
 * @typedef {{time: string, entry?: Entry, has_output?: boolean, checkpoint?: Checkpoint, can_undo?: boolean, undone?: boolean, undoes?: string}} Moment
 * @typedef {{version?: string, head?: string, unsaved?: string, moments?: Moment[], truncated?: boolean}} TimelineResult
 * @typedef {{
 *   id: string, sandbox: string, tool: string, subject: string, client?: string, detail?: string, question?: string, command?: string,
 *   held?: boolean, plan?: string, parts?: {text: string, decision: string, reason: string}[], rules?: string[], expires_at: string,
 * }} Approval
 */

/**
 * @typedef {{
 *   sandboxes: [{}, {sandboxes: Sandbox[], project: string, first: string, notices?: string[]}],
 *   approvals: [{}, Approval[]],
 *   viewed: [{}, string[]],
 *   mark: [{key: string, viewed: boolean}, {}],
 *   timeline: [{sandbox: string, limit: number, known?: string}, TimelineResult],
 *   output: [{sandbox: string, seq: number}, {output: string}],
 *   review: [View & {known?: string}, ReviewResult],
 *   file: [View & {key: string}, ReviewFileResult],
 *   page: [View & {key: string, after: boolean, page: number}, {text: string}],
 * }} Queries
 * @typedef {{
 *   approve: [{approval: string, always: boolean}, ActionResult],
 *   deny: [{approval: string}, ActionResult],
 *   capture: [{sandbox: string}, ActionResult],
 *   restore: [{sandbox: string, checkpoint: string}, ActionResult],
 *   apply: [{sandbox: string, plan?: string, chosen?: ChosenFile[]}, ActionResult],
 *   discard: [{sandbox: string, chosen: ChosenFile[]}, ActionResult],
 *   pull: [{sandbox: string, on_conflict?: string, chosen?: ChosenFile[], everything?: boolean}, ActionResult],
 *   "undo-apply": [{sandbox: string, checkpoint: string}, ActionResult],
 *   "undo-step": [{sandbox: string, checkpoint: string}, ActionResult],
 * }} Actions
 */

/**
 * Calls an operation. It throws a {@link Failure}.
 * @template {keyof (Queries & Actions)} Name
 * @param {Name} operation
 * @param {(Queries & Actions)[Name][0]} request
 * @param {AbortSignal} [signal]
 * @returns {Promise<(Queries & Actions)[Name][1]>}
 */
export async function call(operation, request, signal) {
  const headers = { Authorization: `Bearer ${new URLSearchParams(location.search).get("token")}` };
  let response, body;
  try {
    response = await fetch(`/api/${operation}`, { method: "POST", headers, body: JSON.stringify(request), signal });
    body = await response.json();
  } catch {
    throw { code: "disconnected", message: "The server is gone, or has a new token. Run `sandbox-mcp ui` and open the address that it prints." };
  }
  if (!response.ok) throw body;
  return body;
}

/**
 * Returns what a call threw. Anything else is a fault of the page, and is thrown on.
 * @param {unknown} thrown
 */
export function failureOf(thrown) {
  if (thrown instanceof Error) throw thrown;
  return /** @type {Failure} */ (thrown);
}
