// All that the page shows. A value is replaced and never changed, so a part of the page redraws only if its own are new.

/** @import { Approval, Failure, FileReview, Moment, ReviewResult, Sandbox, TimelineResult, View } from "./api.js" */
/** @import { Route } from "./route.js" */

/** The part of the state that starts afresh with each route. */
export const blankView = () => ({
  /** @type {Moment | undefined} */ moment: undefined,
  /** @type {string | undefined} */ output: undefined,
  /** @type {View | undefined} */ view: undefined,
  /** @type {ReviewResult | undefined} */ review: undefined,
  /** @type {Failure | undefined} why there is no review */ failure: undefined,
  /** @type {FileReview[]} */ files: [],
  /** @type {FileReview[]} those that the filter lets through */ shown: [],
  /** @type {Set<string>} by idOf */ chosen: new Set(),
  /** @type {Set<string>} the files that changed while they were listed, by idOf */ updated: new Set(),
  /** @type {Set<string>} the keys of the files that were listed last */ listed: new Set(),
  filter: "",
});

export const state = {
  project: "",
  /** @type {Sandbox[] | undefined} */ sandboxes: undefined,
  /** @type {string[]} */ notices: [],
  /** @type {Failure | undefined} why the page is not being updated */ trouble: undefined,
  /** @type {Approval[]} */ approvals: [],
  approvalsFolded: false,
  /** @type {Route} */ route: { sandbox: "" },
  /** @type {TimelineResult} */ timeline: {},
  /** @type {Set<string>} by key, which changes with the content */ viewed: new Set(),
  split: localStorage.getItem("split") === "true",
  ...blankView(),
};

/** @type {(() => void)[]} */
const listeners = [];

/** @param {() => void} draw */
export function onChange(draw) {
  listeners.push(draw);
}

/** @param {Partial<typeof state>} values */
export function update(values) {
  Object.assign(state, values);
  for (const draw of listeners) draw();
}
