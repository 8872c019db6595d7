// Text from a sandbox. It reaches the document only through here, as text nodes, with nothing in it hidden.

// What a reader would miss, or what would reorder the text. The selector that makes an emoji is harmless.
const HIDDEN = /(?:(?!(?<=\p{Extended_Pictographic})\ufe0f)[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\ufffd])+/gu;

// Nearly every line is only this, and then costs a single node.
const PLAIN = /^[\t\n -~]*$/;

/** @type {Record<string, string>} */
const NAMED = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/** @param {string} character */
function spell(character) {
  const code = character.codePointAt(0) ?? 0;
  const hex = (/** @type {number} */ digits) => code.toString(16).padStart(digits, "0");
  return NAMED[character] ?? (code < 0x80 ? `\\x${hex(2)}` : code > 0xffff ? `\\U${hex(8)}` : `\\u${hex(4)}`);
}

/**
 * Spells out hidden characters, in marks that tell them from text which only spells an escape.
 * @param {string} text
 */
export function visible(text) {
  const nodes = new DocumentFragment();
  let done = 0;
  for (const run of text.matchAll(HIDDEN)) {
    const mark = document.createElement("span");
    mark.className = "escape";
    mark.textContent = Array.from(run[0], spell).join("");
    nodes.append(text.slice(done, run.index), mark);
    done = run.index + run[0].length;
  }
  nodes.append(text.slice(done));
  return nodes;
}

/**
 * Is {@link visible} for text whose line ends and tabs are layout.
 * @param {string} text
 */
export function multiline(text) {
  if (PLAIN.test(text)) return document.createTextNode(text);
  const nodes = new DocumentFragment();
  text.split(/([\n\t]+)/).forEach((piece, i) => nodes.append(i % 2 ? piece : visible(piece)));
  nodes.normalize();
  return nodes;
}

/**
 * Is {@link visible} for an attribute, such as a tooltip.
 * @param {string} text
 */
export const spelled = (text) => text.replace(HIDDEN, (run) => Array.from(run, spell).join(""));

/**
 * Shows a message of the server's as a sentence, with its `commands` as code.
 * @param {string} message
 */
export function sentence(message) {
  const whole = message.charAt(0).toUpperCase() + message.slice(1) + (/[.!?]$/.test(message) ? "" : ".");
  return whole.split(/`([^`]+)`/).map((piece, i) => {
    if (i % 2 === 0) return multiline(piece);
    const code = document.createElement("code");
    code.append(visible(piece));
    return code;
  });
}
