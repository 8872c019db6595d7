// The review page starts here.
//
// sync.js keeps state.js equal to the server, and each module named below draws its part of the page from that state.
// actions.js has what the buttons do. diff/list.js is the way into the diff, of which only the part near the screen exists.

import { drawApprovals } from "./approvals.js";
import { drawCards } from "./diff/list.js";
import { drawHeader } from "./header.js";
import { listenForKeys } from "./keys.js";
import { setUpPanels } from "./panels.js";
import { onChange } from "./state.js";
import { drawSummary } from "./summary.js";
import { startSync } from "./sync.js";
import { drawTimeline } from "./timeline.js";
import { drawToolbar } from "./toolbar.js";
import { drawTree } from "./tree.js";

for (const draw of [drawHeader, drawApprovals, drawTimeline, drawToolbar, drawSummary, drawTree, drawCards]) onChange(draw);
setUpPanels();
listenForKeys();
startSync();
