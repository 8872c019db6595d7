// An image before and after. Each is a data: address in an img element, where not even an SVG can run or load anything.

import { call, failureOf } from "../api.js";
import { attributes, fill, h } from "../dom.js";
import { hasSides } from "../files.js";
import { size } from "../format.js";
import { sentence } from "../text.js";
import { queued } from "./queue.js";

/** @import { FileReview, FileVersion } from "../api.js" */
/** @import { Content } from "./content.js" */

/**
 * @param {string} label
 * @param {string} kind
 * @param {FileVersion} version
 */
function figure(label, kind, version) {
  const dimensions = h("span"), image = attributes(new Image(), { alt: label });
  image.onload = () => fill(dimensions, `${image.naturalWidth} × ${image.naturalHeight}`);
  image.onerror = () => fill(dimensions, "cannot be shown");
  if (version.image) image.src = `data:${version.media_type};base64,${version.image}`;
  return h(`figure.${kind}`, h("div.picture", version.image ? image : h("span.faint", "Not an image, or too large to show")),
    h("figcaption.facts", h("strong", label), dimensions, h("span", size(version.size))));
}

/**
 * The images are loaded each time that they come near the screen, so that they take no memory otherwise.
 * @param {FileReview} file
 * @param {Content} content
 * @param {(change: () => void) => void} redraw
 */
export function imagePair(file, content, redraw) {
  const element = h("div.images"), labels = hasSides(file) ? ["Project", "Sandbox"] : ["Before", "After"];
  queued(() => element.isConnected, () => call("file", content.request)).then(
    (result) => redraw(() => fill(element, result?.before && figure(labels[0], "before", result.before), result?.after && figure(labels[1], "after", result.after))),
    (thrown) => fill(element, h("p.note.bad", sentence(failureOf(thrown).message))));
  return element;
}
