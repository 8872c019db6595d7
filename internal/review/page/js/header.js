// The top of the page: the project, its sandboxes, and whether what is shown is up to date.

import { capture, restore } from "./actions.js";
import { attributes, button, byId, changeDetector, chooseWithArrows, fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { addressOf, go } from "./route.js";
import { state } from "./state.js";
import { sentence } from "./text.js";

/** @import { Sandbox } from "./api.js" */

const tabsChanged = changeDetector(), statusChanged = changeDetector();

/** @param {Sandbox} box */
function tab({ name, status, provider, processes, unisolated }) {
  const running = processes > 0 && `${processes} ${processes === 1 ? "process" : "processes"}`;
  return attributes(h("a.tab",
    attributes(h(`span.dot.${status === "running" ? "good" : "off"}`), { role: "img", "aria-label": status }), name,
    running && h("span.faint", running), unisolated && h("span.tag.warn", "no isolation")), {
    href: addressOf({ sandbox: name }), title: `${status}, on ${provider}`, "data-key": name, "aria-current": name === state.route.sandbox ? "page" : undefined,
  });
}

/** @param {1 | -1} direction */
export function stepSandbox(direction) {
  const { sandboxes = [], route } = state;
  const next = sandboxes.at((sandboxes.findIndex((box) => box.name === route.sandbox) + direction) % sandboxes.length);
  if (next) go({ sandbox: next.name });
}

chooseWithArrows(byId("sandboxes"), ".tab");

export function drawHeader() {
  const { project, sandboxes = [], route, trouble, timeline: { unsaved, head = "" } } = state;
  if (tabsChanged(project, JSON.stringify(sandboxes.map((box) => [box.name, box.status, box.processes])), route.sandbox)) {
    fill(attributes(byId("project"), { title: project }), project.split("/").pop() || "sandbox-mcp");
    fill(byId("sandboxes"), sandboxes.map(tab));
    byId("sandboxes").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  const notices = [...state.notices, ...(sandboxes.find((box) => box.name === route.sandbox)?.notices ?? [])];
  if (!statusChanged(trouble?.message, unsaved, unsaved && head, notices.join("\n"))) return;
  const [tone, word] = trouble ? ["bad", "not updating"] : unsaved ? ["warn", "out of date"] : ["good", "live"];
  fill(attributes(byId("link"), { title: word }), h(`span.dot.${tone}`), h("span.word", word));
  fill(byId("trouble"),
    trouble && h("div.banner.bad", icon("warning"), h("p.grow", sentence(trouble.message))),
    unsaved && h("div.banner.warn", icon("warning"),
      h("p.grow", h("strong", "This diff is out of date, since the workspace is past its limit. "), sentence(unsaved)),
      h("span.row", button("button.small", "again", capture, "Look again"),
        button("button.small", "restore", () => restore(head, "The last checkpoint from before the limit was passed"), "Restore…"))),
    notices.map((line) => h("div.banner.warn", icon("warning"), h("p.grow", sentence(line)))));
}
