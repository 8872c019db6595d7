// The worker behind highlight.js. It turns the library's markup into offsets, so no markup ever reaches the page.

import hljs from "../../third_party/highlight.js/highlight.min.js";
import { EXTRA_LANGUAGES, languageOf } from "./languages.js";

/** @import { Colours } from "./highlight.js" */

// The library escapes every < and &, so its output is only these.
const PIECE = /<span class="([^"]*)">|<\/span>|&[^;]+;|\n|[^<&\n]+/g;

/** @param {string} markup */
function coloursOf(markup) {
  /** @type {Colours} */
  const lines = [[]];
  const open = [""];
  let at = 0;
  for (const [piece, classes] of markup.matchAll(PIECE)) {
    if (classes !== undefined) {
      open.push(classes.startsWith("hljs-") ? classes.split(" ")[0] : "");
    } else if (piece === "</span>") {
      open.pop();
    } else if (piece === "\n") {
      lines.push([]);
      at = 0;
    } else {
      const line = lines[lines.length - 1], className = open[open.length - 1];
      at += piece.startsWith("&") ? 1 : piece.length;
      if (line.at(-1)?.[1] === className) line.pop();
      line.push([at, className]);
    }
  }
  return lines;
}

onmessage = async (/** @type {MessageEvent<{path: string, text: string}>} */ { data: { path, text } }) => {
  const language = languageOf(path, text);
  if (EXTRA_LANGUAGES.includes(language) && !hljs.getLanguage(language)) {
    hljs.registerLanguage(language, (await import(`../../third_party/highlight.js/${language}.min.js`)).default);
  }
  postMessage(hljs.getLanguage(language) ? coloursOf(hljs.highlight(text, { language, ignoreIllegals: true }).value) : []);
};
