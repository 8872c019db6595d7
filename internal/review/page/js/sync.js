// Keeps the state equal to the server's, by asking again and again. An answer that says nothing new is short.

import { call, failureOf } from "./api.js";
import { unpressed } from "./dom.js";
import { stateWith } from "./files.js";
import { addressOf, currentRoute, isStep, viewOf } from "./route.js";
import { blankView, state, update } from "./state.js";

const POLL_MS = 1000;
// A hidden tab only keeps the count of approvals in its title.
const HIDDEN_POLL_MS = 5000;
const MOMENTS = 100;

let moments = MOMENTS;
let hasMarks = false;
// An action can change a review in ways that the server's quick check does not see, so the next one is made afresh.
let distrustReview = false;
/** @type {Map<string, Pick<typeof state, "filter" | "chosen" | "listed" | "updated">>} what the reader left in each view that is not a step, by its address */
const left = new Map();

/**
 * Runs a load again and again. The function that it returns drops the load that is under way, and starts the next.
 * @param {(signal: AbortSignal) => Promise<void>} load
 */
function repeat(load) {
  let round = new AbortController();
  (async () => {
    for (;;) {
      const { signal } = (round = new AbortController());
      const began = performance.now();
      try {
        await load(signal);
      } catch (thrown) {
        if (!signal.aborted) update({ trouble: failureOf(thrown) });
      }
      // After a slow load it waits as long again, so that a busy project does not keep the server at work.
      const wait = Math.max(document.hidden ? HIDDEN_POLL_MS : POLL_MS, performance.now() - began);
      if (signal.aborted) continue;
      await new Promise((resolve) => {
        signal.onabort = resolve;
        setTimeout(resolve, wait);
      });
    }
  })();
  return () => round.abort();
}

/**
 * Waits until an answer may be drawn.
 * @template T
 * @param {Promise<T>} answer
 * @param {AbortSignal} signal
 */
async function fresh(answer, signal) {
  const value = await answer;
  await unpressed();
  signal.throwIfAborted();
  return value;
}

/**
 * Returns the old value if the new one is equal to it, so that nothing is redrawn.
 * @template T
 * @param {T} old
 * @param {T} value
 */
const unlessEqual = (old, value) => (JSON.stringify(old) === JSON.stringify(value) ? old : value);

/** @param {AbortSignal} signal */
async function loadApprovals(signal) {
  update({ approvals: unlessEqual(state.approvals, await fresh(call("approvals", {}, signal), signal)) });
}

/** @param {AbortSignal} signal */
async function loadSandboxes(signal) {
  const { sandboxes, notices = [], project, first } = await fresh(call("sandboxes", {}, signal), signal);
  update({ project, sandboxes: unlessEqual(state.sandboxes, sandboxes), notices: unlessEqual(state.notices, notices) });
  if (!state.route.sandbox && sandboxes.length > 0) {
    location.replace(addressOf({ sandbox: sandboxes.some((box) => box.name === first) ? first : sandboxes[0].name }));
  }
}

/** @param {AbortSignal} signal */
async function loadTimeline(signal) {
  const { route: { sandbox, step }, timeline: known } = state;
  const answer = await fresh(call("timeline", { sandbox, limit: moments, known: known.version }, signal), signal);
  const timeline = unlessEqual(known, answer.version === known.version ? { ...known, unsaved: answer.unsaved } : answer);
  const moment = unlessEqual(state.moment, timeline.moments?.find((one) => isStep(one, step)) ?? state.moment);
  update({ timeline, moment });
  if (moment?.has_output && moment.entry && state.output === undefined) {
    update(await fresh(call("output", { sandbox, seq: moment.entry.seq }, signal), signal));
  }
}

/** @param {AbortSignal} signal */
async function loadReview(signal) {
  const view = unlessEqual(state.view, viewOf(state.route, state.moment));
  if (!view) return;
  const review = await fresh(call("review", { ...view, known: distrustReview ? undefined : state.review?.version }, signal), signal);
  distrustReview = false;
  if (review.version !== state.review?.version) update({ view, ...stateWith(review) });
}

/** @param {AbortSignal} signal */
async function loadView(signal) {
  if (document.hidden) return;
  if (!hasMarks) update({ viewed: new Set(await call("viewed", {}, signal)) });
  hasMarks = true;
  await loadSandboxes(signal);
  let failure;
  try {
    if (state.route.sandbox) await loadTimeline(signal).then(() => loadReview(signal));
  } catch (thrown) {
    signal.throwIfAborted();
    failure = failureOf(thrown);
    // Any other failure may pass, so the diff stays where it is, under a notice.
    if (failure.code !== "not_found" && failure.code !== "invalid_argument") throw failure;
    update({ ...blankView(), failure: state.failure });
  }
  update({ failure: unlessEqual(state.failure, failure), trouble: undefined });
}

/** @type {(() => void)[]} */
let loops = [];

/** Loads everything now. */
export function refresh() {
  distrustReview = true;
  for (const restart of loops) restart();
}

export function showOlderMoments() {
  moments *= 2;
  refresh();
}

function followRoute() {
  const route = currentRoute();
  const sameSandbox = route.sandbox === state.route.sandbox;
  if (!sameSandbox) moments = MOMENTS;
  const timeline = sameSandbox ? state.timeline : {};
  const { filter, chosen, listed, updated } = state;
  if (!state.route.step) left.set(addressOf(state.route), { filter, chosen, listed, updated });
  update({ ...blankView(), ...left.get(addressOf(route)), route, timeline, moment: timeline.moments?.find((one) => isStep(one, route.step)) });
  refresh();
}

export function startSync() {
  followRoute();
  loops = [repeat(loadApprovals), repeat(loadView)];
  addEventListener("hashchange", followRoute);
  document.addEventListener("visibilitychange", () => loops.forEach((restart) => restart()));
}
