// The diff: a card for each file. Whatever is added, measured or replaced, the line that is being read stays where it is.

import { byId, changeDetector } from "../dom.js";
import { idOf } from "../files.js";
import { addressOf } from "../route.js";
import { state } from "../state.js";
import { Card } from "./card.js";
import { itemAt, showWindow, topOf, unmount } from "./window.js";

/** @import { FileReview } from "../api.js" */
/** @import { Spot } from "./card.js" */
/** @typedef {{card: Card, spot: Spot}} Place What is at the top of the screen. */

// Below this width there is no room for two columns.
const SPLIT_WIDTH = 640;

const scroller = byId("changes"), holder = byId("cards");
const routeChanged = changeDetector(), filesChanged = changeDetector(), marksChanged = changeDetector();

/** @type {Map<string, Card>} by idOf, with those that the filter hides */
let all = new Map();
/** @type {Card[]} */
let cards = [];
/** @type {Card | undefined} */
let current;
/** @type {Map<string, {all: typeof all, place?: Place}>} A look at a step or at another sandbox does not lose the place. By address. */
const left = new Map();
let address = ""; // of the view on the screen, unless it is a step
/** @type {Place | undefined} where to go once the view's files have come */
let returnTo;
let origin = 0; // where the first card was when the heights were last measured
let pinnedAt = -1; // the current card was chosen and not scrolled to, and stays current until the reader leaves this position
let announce = (/** @type {FileReview} */ _) => {};

/** @param {(file: FileReview) => void} listener */
export function onCurrentFile(listener) {
  announce = listener;
}

export const currentCard = () => current;

/** @returns {Place | undefined} nothing while the summary is in view */
function presentPlace() {
  const y = scroller.scrollTop - origin;
  if (cards.length === 0 || y < -1 || scroller.scrollTop === 0) return undefined;
  const [card, offset] = itemAt(cards, y + 1);
  return { card, spot: card.spotAt(offset - 1) };
}

/**
 * Makes a change, draws what is near the screen, and scrolls so that the reader's place has not moved.
 * @param {() => Place | void} [change] may return another place to go to
 */
function redraw(change) {
  const start = scroller.scrollTop, pinned = Math.abs(start - pinnedAt) < 1, before = cards;
  let place = presentPlace();
  const target = change?.();
  if (target) {
    place = target;
  } else if (place && cards !== before && !cards.includes(place.card)) {
    const remaining = new Set(cards), next = before.slice(before.indexOf(place.card)).find((card) => remaining.has(card));
    place = next && { card: next, spot: { offset: 0 } };
  }
  const split = state.split && scroller.clientWidth >= SPLIT_WIDTH;
  for (const card of cards) card.setSplit(split);
  origin = holder.offsetTop;
  const position = () => (place ? origin + topOf(cards, place.card) + place.card.offsetOf(place.spot) : start);

  // Measuring moves things, so it is repeated until what is drawn covers the screen.
  const screen = scroller.clientHeight;
  for (let round = 0, moved = true; moved && round < 4; round++) {
    const from = position() - origin - screen, to = from + 3 * screen;
    const shown = showWindow(holder, cards, from, to);
    for (const [card, top] of shown) card.showBlocks(from - top, to - top);
    moved = shown.map(([card]) => card.measure()).includes(true);
  }
  // Setting it when nothing moved would stop a smooth scroll.
  if (Math.abs(position() - scroller.scrollTop) >= 1) scroller.scrollTop = position();

  const kept = target?.card ?? (pinned && current && cards.includes(current) ? current : undefined);
  pinnedAt = kept ? scroller.scrollTop : -1;
  setCurrent(kept ?? presentPlace()?.card ?? cards[0]);
}

/** @param {Card | undefined} card */
function setCurrent(card) {
  if (card !== current) current?.element?.classList.remove("current");
  card?.element?.classList.add("current");
  if (card && card !== current) announce(card.file);
  current = card;
}

export function drawCards() {
  const { route, view, files, shown } = state;
  if (routeChanged(route)) {
    if (address) left.set(address, { all, place: returnTo ?? presentPlace() });
    address = route.step ? "" : addressOf(route);
    cards.forEach(unmount);
    [all, returnTo, cards, pinnedAt] = [left.get(address)?.all ?? new Map(), left.get(address)?.place, [], -1];
    scroller.scrollTop = 0;
  }
  const relist = filesChanged(shown);
  if (!marksChanged(shown, state.chosen, state.viewed, state.updated, state.split)) return;
  redraw(() => {
    if (relist && view) {
      all = new Map(files.map((file) => [idOf(file), all.get(idOf(file))?.setFile(file) ?? new Card(view, file, redraw)]));
    }
    if (relist) {
      const listed = new Set(shown.flatMap((file) => all.get(idOf(file)) ?? []));
      cards.filter((card) => !listed.has(card)).forEach(unmount);
      cards = [...listed];
    }
    for (const card of cards) card.followMarks();
    if (!view || !returnTo) return undefined;
    const place = returnTo;
    returnTo = undefined;
    return cards.includes(place.card) ? place : undefined;
  });
}

/**
 * @param {Card} card
 * @param {Spot} spot
 */
function goTo(card, spot) {
  redraw(() => ({ card, spot }));
  card.element?.focus({ preventScroll: true });
}

/** @param {FileReview} file */
export function goToFile(file) {
  const card = all.get(idOf(file));
  if (card && cards.includes(card)) goTo(card, { offset: 0 });
}

/** @param {1 | -1} direction */
export function stepFile(direction) {
  // From the summary, the next file is the first.
  const fromSummary = pinnedAt < 0 && scroller.scrollTop < origin - scroller.clientHeight / 4;
  const next = fromSummary ? cards[0] : current && cards[cards.indexOf(current) + direction];
  if (next) goTo(next, { offset: 0 });
  else if (direction < 0) scroller.scrollTop = 0;
}

/** @param {1 | -1} direction */
export function stepHunk(direction) {
  // The hunks of a file that is still loading are not known, and must not be skipped.
  if (!current || (direction > 0 && current.open && !current.content)) return;
  const card = current, offset = scroller.scrollTop - origin - topOf(cards, card);
  const ahead = card.hunks().filter((spot) => (card.offsetOf(spot) - Math.max(offset, 0)) * direction > 1);
  const spot = direction > 0 ? ahead[0] : ahead.at(-1), previous = cards[cards.indexOf(card) - 1];
  if (spot) goTo(card, spot);
  else if (direction < 0 && previous) goTo(previous, previous.hunks().at(-1) ?? { offset: 0 });
  else stepFile(direction);
}

scroller.onscroll = () => redraw();
// A click in a card makes it the one that the keys act on, and decides on which side a selection stays.
holder.onpointerdown = ({ target }) => {
  const line = target instanceof Element && target.closest(".pair > .line");
  holder.className = line ? (line.nextSibling ? "selects-left" : "selects-right") : "";
  const card = cards.find(({ element }) => target instanceof Node && element?.contains(target));
  if (!card) return;
  pinnedAt = scroller.scrollTop;
  setCurrent(card);
};
const resizes = new ResizeObserver(() => redraw());
resizes.observe(scroller);
resizes.observe(byId("summary"));
