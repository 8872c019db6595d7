// What an apply does to one branch.

import { h } from "./dom.js";
import { count } from "./format.js";
import { icon } from "./icons.js";

// Of a longer list only the newest few are open, so that the files are not pushed off the screen.
const SHORT_LIST = 6, NEWEST = 4;

/** @type {Set<string>} the branches whose lists were opened, which stay so when they are drawn again */
const opened = new Set();

/** @param {import("./api.js").BranchMoved} branch */
export function commitList({ name, summary, commits = [], commit_count: total = 0 }) {
  const items = commits.map(({ id, subject }) => h("li", icon("commit"), h("span.grow", subject), h("code.faint", id.slice(0, 10))));
  const open = total > SHORT_LIST ? NEWEST : total;
  const older = /** @type {HTMLDetailsElement} */ (h("details", h("summary", count(total - open, "older commit")),
    h("ul", items.slice(open), total > items.length && h("li.faint", `and ${count(total - items.length, "more commit")}`))));
  older.open = opened.has(name);
  older.ontoggle = () => (older.open ? opened.add(name) : opened.delete(name));
  return h("section.box.commits",
    h("h3", icon("branch"), h("span", summary.charAt(0).toUpperCase() + summary.slice(1))), h("ul", items.slice(0, open)), total > open && older);
}
