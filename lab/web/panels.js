// What was known and chosen at one step.
// Each factory returns {element, update(episode, stepIndex)}, or null if the episode has no data for its panel.
import { createChart } from "./chart.js";
import { createCard, createElement, createValueList, formatIdentifier, formatNumber } from "./dom.js";

const PULSE_HISTORY_STEPS = 60;
const MIN_STRENGTH_AXIS_PERCENT = 30;
const ACTION_COLUMNS = ["teacher", "proposed", "executed"];
const SOLVER_DIAGNOSTICS = ["status", "iterations", "slack", "primal_residual", "dual_residual", "allocation_error"];

function describeShieldOutput(episode, step, { reasons, sources }) {
  if (episode.shield === "off") return "No shield: every proposal is executed.";
  if (!step.reason) return `✓ Accepted by the ${episode.shield} shield.`;
  const verdict = step.vetoed ? "✕ Vetoed." : "! Failed the check, but nothing better was found.";
  return `${verdict} ${reasons[step.reason] ?? formatIdentifier(step.reason)} ${sources[step.source] ?? ""}`;
}

function describeLatency({ policy_ms: milliseconds, batch_size: batchSize }) {
  if (milliseconds === undefined) return "";
  return `Decision time: ${milliseconds} ms${batchSize > 1 ? ` for ${batchSize} flights together` : ""}.`;
}

function createTable(headings, rowCount, cellSelector = "td") {
  const rows = Array.from({ length: rowCount }, () =>
    createElement(
      "tr",
      {},
      createElement("td"),
      headings.slice(1).map(() => createElement(cellSelector)),
    ),
  );
  const headingRow = createElement(
    "tr",
    {},
    headings.map((heading) => createElement("th", {}, heading)),
  );
  return { element: createElement("table", {}, headingRow, rows), rows };
}

/** A table of each actuator's value, for continuous and MultiDiscrete actions. */
function createActuatorTable({ actuators }) {
  const { element, rows } = createTable(["actuator", ...ACTION_COLUMNS], actuators.length);
  const update = (step) =>
    actuators.forEach(({ name, unit, choices }, index) => {
      const values = ACTION_COLUMNS.map((column) => step[column]?.[index]);
      const texts = values.map((value) => (choices ? (choices[value] ?? "–") : formatNumber(value)));
      [unit ? `${name}, ${unit}` : name, ...texts].forEach(
        (text, column) => (rows[index].cells[column].textContent = text),
      );
    });
  return { element, update };
}

function createDecisionPanel(task, _, explanations) {
  const entries = ACTION_COLUMNS.map((column) => [column, (step) => task.actions[step[column]] ?? "–"]);
  const actions = task.actuators.length ? createActuatorTable(task) : createValueList("dl.facts", entries);
  const verdict = createElement("p.verdict");
  const latency = createElement("p.note");
  const update = (episode, stepIndex) => {
    const step = episode.steps[stepIndex];
    actions.update(step);
    verdict.textContent = describeShieldOutput(episode, step, explanations);
    verdict.classList.toggle("veto", Boolean(step.vetoed));
    latency.textContent = describeLatency(step);
  };
  return { element: createCard("Decision", actions.element, verdict, latency), update };
}

const makePercentCell = (percent) => ({ text: percent === null ? "–" : `${Math.round(percent)}%`, percent });

function fillCell(cell, { text, percent }) {
  cell.textContent = text;
  cell.style.setProperty("--percent", `${percent ?? 0}%`);
}

/** Each discrete action's probability and cost. */
function createOptionsPanel(task, { steps: [firstStep] }) {
  if (task.actuators.length) return null;
  const getCostCell = ({ extra_costs: costs, teacher }, action) => ({
    text: costs[action] || action !== teacher ? `+${formatNumber(costs[action])}` : "best",
  });
  const columns = [
    firstStep.probabilities && ["probability", (step, action) => makePercentCell(step.probabilities[action])],
    firstStep.diagnostic.fractions && [
      "fraction",
      (step, action) => makePercentCell(100 * step.diagnostic.fractions[action]),
    ],
    firstStep.diagnostic.scores && [
      "score",
      (step, action) => ({ text: formatNumber(step.diagnostic.scores[action]) }),
    ],
    firstStep.extra_costs && ["extra cost", getCostCell],
  ].filter(Boolean);
  const table = createTable(["action", ...columns.map(([heading]) => heading)], task.actions.length, "td.bar");
  const note = createElement("p.note");
  const update = (episode, stepIndex) => {
    const step = episode.steps[stepIndex];
    table.rows.forEach((row, action) => {
      const marker = action === step.executed ? " ◀" : action === step.proposed ? " ✕" : "";
      row.cells[0].textContent = task.actions[action] + marker;
      row.classList.toggle("executed", action === step.executed);
      columns.forEach(([, getCell], index) => fillCell(row.cells[index + 1], getCell(step, action)));
    });
    const costText = step.extra_costs ? ` The teacher's best plan costs ${formatNumber(step.best_cost)}.` : "";
    note.textContent = `◀ executed, ✕ vetoed.${costText}`;
  };
  return { element: createCard("Options", table.element, note), update };
}

function createBarChart(barCount) {
  const bars = Array.from({ length: barCount }, () => createElement("i"));
  const update = (percentages) => bars.forEach((bar, index) => (bar.style.height = `${percentages[index] ?? 0}%`));
  return { element: createElement("div.bars", {}, bars), update };
}

/** A student's distribution over each actuator's options. `probabilities` holds the groups end to end. */
function createDistributionsPanel({ actuators }, episode) {
  if (!actuators.length || !episode.steps[0].probabilities) return null;
  const levelCount = episode.steps[0].probabilities.length / actuators.length;
  const optionCounts = actuators.map(({ choices }) => choices?.length ?? levelCount);
  const groups = actuators.map(({ name }, index) => ({ name, ...createBarChart(optionCounts[index]) }));
  const update = (episode, stepIndex) => {
    const probabilities = [...episode.steps[stepIndex].probabilities];
    groups.forEach((group, index) => group.update(probabilities.splice(0, optionCounts[index])));
  };
  const figures = groups.map(({ name, element }) =>
    createElement("div", {}, element, createElement("p.note", {}, name)),
  );
  const note = actuators[0].choices
    ? "The probability of each choice, in order."
    : "The probability of each level, lowest first. The proposal is their expectation.";
  return {
    element: createCard("Options", createElement("div.facts", {}, figures), createElement("p.note", {}, note)),
    update,
  };
}

function createPromptPanel(_, { steps: [firstStep] }) {
  if (!firstStep.prompt) return null;
  const text = createElement("p.prompt");
  const update = (episode, stepIndex) => (text.textContent = episode.steps[stepIndex].prompt);
  return { element: createCard("Prompt", text), update };
}

/** The true strength of one part that can fail, against its estimate if the task has one. */
function createStrengthPanel(task, episode, part) {
  const estimateName = Object.hasOwn(task.estimates, part) ? task.estimates[part] : null;
  const isEstimated = Object.hasOwn(episode.steps[0].feature, estimateName);
  if (!isEstimated && episode.steps.every((step) => step.strength[part] === 100)) return null;
  const series = [{ getValue: (step) => step.strength[part], color: "gold", dashes: [5, 5] }];
  if (isEstimated) series.unshift({ getValue: (step) => step.feature[estimateName], color: "blue" });
  // A plant with one unnamed fault stores it under the landers' default part name.
  const name = part === "engine" && !task.lander ? "actuator" : formatIdentifier(part);
  const title = `${name[0].toUpperCase()}${name.slice(1)} strength`;
  const chart = createChart(`${title} over the flight`, series, { includedValues: [MIN_STRENGTH_AXIS_PERCENT, 100] });
  const note = createElement("p.note");
  const update = (episode, stepIndex) => {
    const step = episode.steps[stepIndex];
    chart.draw(episode, stepIndex);
    const estimateText = isEstimated ? `Estimated on board (solid): ${Math.round(step.feature[estimateName])}%. ` : "";
    note.textContent = `${estimateText}True, and hidden from the pilot (dashed): ${Math.round(step.strength[part])}%.`;
  };
  return { element: createCard(title, chart.canvas, note), update };
}

function createSolverPanel(task, { steps: [firstStep] }) {
  if (!task.lander || !firstStep.diagnostic.fractions) return null;
  const entries = SOLVER_DIAGNOSTICS.map((name) => [
    formatIdentifier(name),
    (step) => formatNumber(step.diagnostic[name]),
  ]);
  const diagnostics = createValueList("dl.facts", entries);
  const pulses = createElement("p.prompt");
  const update = (episode, stepIndex) => {
    diagnostics.update(episode.steps[stepIndex]);
    pulses.textContent = episode.steps
      .slice(Math.max(0, stepIndex + 1 - PULSE_HISTORY_STEPS), stepIndex + 1)
      .map(({ executed }) => task.lander.flames[executed])
      .map(([turn, throttle]) => (throttle ? "█" : "<·>"[turn + 1]))
      .join("");
  };
  const legend = createElement("p.note", {}, "Latest pulses: █ main, < left, > right, · coast");
  return { element: createCard("Solver", diagnostics.element, legend, pulses), update };
}

function createCriticPanel(_, { steps: [firstStep] }) {
  if (firstStep.diagnostic.value === undefined) return null;
  const chart = createChart("The critic's value over the flight", [
    { getValue: (step) => step.diagnostic.value, color: "blue" },
  ]);
  const note = createElement("p.note");
  const update = (episode, stepIndex) => {
    chart.draw(episode, stepIndex);
    note.textContent = `Value: ${formatNumber(episode.steps[stepIndex].diagnostic.value)}, the discounted return still to come.`;
  };
  return { element: createCard("Critic", chart.canvas, note), update };
}

function createAttentionPanel(_, { steps: [firstStep] }) {
  if (!firstStep.diagnostic.attention) return null;
  const chart = createBarChart(firstStep.diagnostic.attention.length);
  const note = createElement("p.note");
  const update = (episode, stepIndex) => {
    const weights = episode.steps[stepIndex].diagnostic.attention;
    chart.update(weights.map((weight) => (100 * weight) / Math.max(...weights)));
    note.textContent = `The last ${weights.length} steps, oldest first. The current one has ${Math.round(100 * weights.at(-1))}%.`;
  };
  return { element: createCard("Attention", chart.element, note), update };
}

/** Create the panels that go below the scene, and those that go beside it. */
export function createPanels(task, episode, explanations) {
  const build = (...factories) => factories.map((create) => create(task, episode, explanations));
  const strengthPanels = Object.keys(episode.steps[0].strength).map((part) => createStrengthPanel(task, episode, part));
  const decisionPanels = build(createDecisionPanel, createPromptPanel, createOptionsPanel, createDistributionsPanel);
  return {
    below: build(createCriticPanel, createSolverPanel, createAttentionPanel).filter(Boolean),
    beside: [...strengthPanels, ...decisionPanels].filter(Boolean),
  };
}
