// What the address says to show: #SANDBOX, #SANDBOX/step/STEP or #SANDBOX/against/OTHER.

/** @import { Moment, View } from "./api.js" */
/** @typedef {{sandbox: string, step?: string, against?: string}} Route */

/** @returns {Route} */
export function currentRoute() {
  const [sandbox, kind, name] = location.hash.slice(1).split("/");
  return { sandbox, step: kind === "step" ? name : undefined, against: kind === "against" ? name : undefined };
}

/** @param {Route} route */
export const addressOf = ({ sandbox, step, against }) => `#${sandbox}${step ? `/step/${step}` : against ? `/against/${against}` : ""}`;

/** @param {Route} route */
export function go(route) {
  location.hash = addressOf(route);
}

/**
 * Names a moment in a route.
 * @param {Moment} moment
 */
export const stepOf = ({ checkpoint, entry, undoes }) => checkpoint?.id ?? (entry ? `entry-${entry.seq}` : `undo-${undoes}`);

/**
 * Reports whether a step names a moment. A command is listed by itself until its checkpoint has been taken.
 * @param {Moment} moment
 * @param {string | undefined} step
 */
export const isStep = (moment, step) => step === stepOf(moment) || (moment.entry !== undefined && step === `entry-${moment.entry.seq}`);

/**
 * Returns the diff that a route shows, if it shows one.
 * @param {Route} route
 * @param {Moment} [moment] that its step names
 * @returns {View | undefined}
 */
export function viewOf({ sandbox, step, against }, moment) {
  if (!step) return { sandbox, against };
  const checkpoint = moment?.checkpoint?.id ?? moment?.undoes ?? (step.includes("-") ? undefined : step);
  return checkpoint ? { sandbox, checkpoint } : undefined;
}
