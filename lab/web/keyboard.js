// Manual control: the arrow keys, or buttons to hold on a touch screen.
import { createElement } from "./dom.js";

const KEY_LABELS = { ArrowLeft: "◀ Left", ArrowDown: "▼ Half", ArrowUp: "▲ Full", ArrowRight: "Right ▶" };
const INSTRUCTIONS = "Hold the arrow keys or these buttons: ← → turn, ↑ full thrust, ↓ half thrust.";
const HALF_THROTTLE = 0.51; // above 0.5, so that a lander with no half throttle fires

/** Return the action nearest to `heldKeys`. If the lander cannot turn and thrust at once, turning has priority. */
function findNearestAction(flames, heldKeys) {
  const requestedTurn = heldKeys.has("ArrowRight") - heldKeys.has("ArrowLeft");
  const requestedThrottle = heldKeys.has("ArrowUp") ? 1 : heldKeys.has("ArrowDown") ? HALF_THROTTLE : 0;
  const distances = flames.map(
    ([turn, throttle]) => 2 * Math.abs(turn - requestedTurn) + Math.abs(throttle - requestedThrottle),
  );
  return distances.indexOf(Math.min(...distances));
}

/**
 * Create the control buttons, and listen to the arrow keys until `signal` is aborted.
 * @param {Array<[number, number]>} flames Each action's turn and throttle.
 * @param {function(number): void} onAction Called with the action whenever the held keys change.
 */
export function createKeyboardInput(flames, onAction, signal) {
  const heldKeys = new Set();
  const buttons = {};

  function setKeyState(key, isDown) {
    if (heldKeys.has(key) === isDown) return;
    if (isDown) heldKeys.add(key);
    else heldKeys.delete(key);
    buttons[key].setAttribute("aria-pressed", isDown);
    onAction(findNearestAction(flames, heldKeys));
  }

  function handleKeyEvent(event) {
    if (!Object.hasOwn(KEY_LABELS, event.key)) return;
    event.preventDefault();
    setKeyState(event.key, event.type === "keydown");
  }

  for (const [key, label] of Object.entries(KEY_LABELS)) {
    const pressKey = () => setKeyState(key, true);
    const releaseKey = () => setKeyState(key, false);
    const attributes = { type: "button", onpointerdown: pressKey, onpointerup: releaseKey, onpointerleave: releaseKey };
    buttons[key] = createElement("button", attributes, label);
  }
  addEventListener("keydown", handleKeyEvent, { signal });
  addEventListener("keyup", handleKeyEvent, { signal });
  addEventListener("blur", () => heldKeys.forEach((key) => setKeyState(key, false)), { signal });
  const element = createElement("div.keyboard", {}, Object.values(buttons), createElement("p.note", {}, INSTRUCTIONS));
  signal.addEventListener("abort", () => element.remove());
  return element;
}
