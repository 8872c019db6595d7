// Syntax colours. A worker finds them, so that no file can make the page stutter, and one that takes too long stays plain.

/** @typedef {[end: number, className: string][][]} Colours For each line, where each of its pieces ends. */

const TIME_LIMIT_MS = 10_000;

const script = new URL("highlighter.js", import.meta.url).href;
// The content security policy lets this one policy exist, and it gives no address but this.
const address = Reflect.get(globalThis, "trustedTypes")?.createPolicy("highlighter", { createScriptURL: () => script }).createScriptURL("") ?? script;

/** @type {Worker | undefined} */
let worker;
/** @type {Promise<unknown>} */
let turn = Promise.resolve();

/**
 * @param {string} path
 * @param {string} text
 * @returns {Promise<Colours>} which is empty if the language is not known
 */
export function highlight(path, text) {
  /** @type {Promise<Colours>} */
  const done = turn.then(() => new Promise((resolve) => {
    const giveUp = () => {
      clearTimeout(timer);
      worker?.terminate();
      worker = undefined;
      resolve([]);
    };
    const timer = setTimeout(giveUp, TIME_LIMIT_MS);
    worker ??= new Worker(address, { type: "module" });
    worker.onerror = giveUp;
    worker.onmessage = ({ data }) => {
      clearTimeout(timer);
      resolve(data);
    };
    worker.postMessage({ path, text });
  }));
  turn = done;
  return done;
}
