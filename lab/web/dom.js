// DOM construction and text formatting. Strings only become text nodes, so a user's names can never become markup.

/** Return the JSON that lab/pages.py embedded in the page. */
export const readPageData = () => JSON.parse(document.getElementById("data").textContent);

/**
 * Create an element.
 * @param {string} selector A tag name with optional classes, such as "p.note".
 * @param {object} attributes Attributes. A key that starts with "on" adds an event listener.
 * @param {...*} children Nodes, strings or arrays of them. Empty values are skipped.
 */
export function createElement(selector, attributes = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const createCard = (title, ...children) =>
  createElement("section.card", { "aria-label": title }, createElement("h2", {}, title), children);

export const createButton = (text, label, onclick) =>
  createElement("button", { type: "button", "aria-label": label, title: label, onclick }, text);

/**
 * Create a definition list whose values follow the current step.
 * @param {string} selector The list element, such as "dl.facts".
 * @param {Array<[string, function(object): string]>} entries Each label, and a function from a step to its text.
 */
export function createValueList(selector, entries) {
  const cells = entries.map(() => createElement("dd"));
  const items = entries.map(([label], index) => createElement("div", {}, createElement("dt", {}, label), cells[index]));
  const update = (step) => entries.forEach(([, getText], index) => (cells[index].textContent = getText(step)));
  return { element: createElement(selector, {}, items), update };
}

export const formatIdentifier = (identifier) => identifier.replaceAll("_", " ");

/** Format `value` with at most `digitCount` significant digits. Null and undefined become a dash. */
export function formatNumber(value, digitCount = 4) {
  if (typeof value !== "number") return value ?? "–";
  const magnitude = Math.abs(value);
  const needsExponent = magnitude >= 1e6 || (magnitude > 0 && magnitude < 1e-3);
  return needsExponent ? value.toExponential(1) : String(Number(value.toPrecision(digitCount)));
}

export const formatOutcome = ({ succeeded, outcome }) => `${succeeded ? "✓" : "✕"} ${outcome}`;
