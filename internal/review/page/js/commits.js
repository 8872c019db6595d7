// What an apply does to one branch.

import { h } from "./dom.js";
import { count } from "./format.js";
import { icon } from "./icons.js";

/** @param {import("./api.js").BranchMoved} branch */
export function commitList({ summary, commits = [], commit_count: total = 0 }) {
  return h("section.box.commits",
    h("h3", icon("branch"), h("span", summary.charAt(0).toUpperCase() + summary.slice(1))),
    h("ul", commits.map(({ id, subject }) => h("li", icon("commit"), h("span.grow", subject), h("code.faint", id.slice(0, 10)))),
      total > commits.length && h("li.faint", `and ${count(total - commits.length, "older commit")}`)));
}
