// Loads wait their turn here, so that a quick scroll past a thousand files does not fetch them all.

const AT_ONCE = 3;

/** @type {(() => void)[]} */
const waiting = [];
let running = 0;

/**
 * Runs a load, or resolves to nothing if it is no longer wanted when its turn comes.
 * @template T
 * @param {() => boolean} wanted
 * @param {() => Promise<T>} load
 */
export async function queued(wanted, load) {
  // It always waits once, so the caller's element is on the page by the time that wanted is asked.
  await new Promise((resolve) => {
    waiting.push(() => resolve(undefined));
    next();
  });
  try {
    return wanted() ? await load() : undefined;
  } finally {
    running--;
    next();
  }
}

function next() {
  if (running === AT_ONCE || waiting.length === 0) return;
  running++;
  waiting.shift()?.();
}
