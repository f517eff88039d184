// One policy's episode: the scene, or a plot of each feature and actuator if the task has none, and the panels.
import { createChart } from "./chart.js";
import { createCard, createElement, createValueList, formatNumber, formatOutcome } from "./dom.js";
import { createInstructionLine } from "./instruction.js";
import { createPanels } from "./panels.js";
import { drawScene } from "./scene.js";

const SCENE_LEGEND = "Solid: the trail. Dotted: the path that the MPC predicts. ▼ the fault. ✕ a veto.";
const PLACEHOLDER =
  "Launch, and each decision appears here: what the pilot read, what it proposed, and whether the shield accepted it.";

function createTitledChart(name, series, options, getText) {
  const heading = createElement("h2");
  const chart = createChart(name, series, options);
  const update = (episode, stepIndex) => {
    heading.textContent = `${name}: ${getText(episode.steps[stepIndex])}`;
    chart.draw(episode, stepIndex);
  };
  return { element: createElement("div", {}, heading, chart.canvas), update };
}

function createFeatureChart(task, episode, name) {
  const series = [{ getValue: (step) => step.feature[name], color: "blue" }];
  if (Object.hasOwn(episode.setpoints, name)) {
    series.unshift({ getValue: (step) => step.feature[episode.setpoints[name]], color: "green", dashes: [2, 4] });
  }
  const limits = Object.hasOwn(task.limits, name) ? task.limits[name].filter(Number.isFinite) : [];
  const getText = (step) => `${formatNumber(step.feature[name])} ${task.features[name] ?? ""}`;
  return createTitledChart(name, series, { limits }, getText);
}

function createActuatorChart(actuator, index) {
  const series = [
    { getValue: (step) => step.proposed[index], color: "soft", dashes: [2, 4] },
    { getValue: (step) => step.executed[index], color: "gold" },
  ];
  const getText = ({ executed }) =>
    actuator.choices?.[executed[index]] ?? `${formatNumber(executed[index])} ${actuator.unit}`;
  return createTitledChart(actuator.name, series, { marksVetoes: true }, getText);
}

function createPlantCharts(task, episode) {
  const plottedElsewhere = new Set([...Object.values(task.estimates), ...Object.values(episode.setpoints)]);
  const featureNames = Object.keys(episode.steps[0].feature).filter((name) => !plottedElsewhere.has(name));
  const charts = featureNames.map((name) => createFeatureChart(task, episode, name));
  if (task.actuators.length) {
    charts.push(...task.actuators.map(createActuatorChart));
  } else {
    const series = [{ getValue: (step) => step.executed, color: "gold" }];
    charts.push(createTitledChart("action", series, { marksVetoes: true }, (step) => task.actions[step.executed]));
  }
  const legend = [
    Object.keys(episode.setpoints).length && "Dotted green: the setpoint.",
    Object.keys(task.limits).length && "Dashed red: a safe limit.",
    "Gold: the executed action.",
    episode.vetoSteps.length && task.actuators.length && "Dotted grey: the proposal.",
    episode.vetoSteps.length && "Red ticks: vetoes.",
    episode.faultStep !== null && "▼ the fault.",
  ];
  return {
    element: createElement(
      "div.charts",
      {},
      charts.map((chart) => chart.element),
    ),
    legend: legend.filter(Boolean).join(" "),
    update: (...position) => charts.forEach((chart) => chart.update(...position)),
  };
}

function createLanderReadouts(task, episode) {
  const entries = Object.entries(task.lander.readouts)
    .filter(([name]) => name in episode.steps[0].feature)
    .map(([name, label]) => [label, (step) => formatNumber(step.feature[name])]);
  // The pose's tilt has the start form's unit and sign on every lander. The feature of that name may not.
  entries.push(["tilt right, °", (step) => formatNumber(step.tilt, 3)]);
  const list = createValueList("dl.readouts", entries);
  return {
    element: list.element,
    legend: SCENE_LEGEND,
    update: (_, stepIndex) => list.update(episode.steps[stepIndex]),
  };
}

function describeShield({ shield, extra_inputs: extraInputs }) {
  const shieldText = shield === "off" ? "no shield" : `${shield} shield`;
  return extraInputs ? `${shieldText}; it also sees ${extraInputs}` : shieldText;
}

/** List what made a touchdown a crash: its position, and each landing limit that it exceeded. */
function findCrashCauses(lander, { scene, final_state: state }) {
  const isOnPad = scene.pads.some(([left, right]) => left + lander.size <= state.x && state.x <= right - lander.size);
  const exceededLimits = lander.landing_limits
    .filter(({ quantity, maximum }) => Math.abs(state[quantity]) > maximum)
    .map(
      ({ quantity, label, maximum, unit }) =>
        `${label} ${formatNumber(Math.abs(state[quantity]), 3)} ${unit}, over the limit of ${maximum}`,
    );
  return isOnPad ? exceededLimits : ["not on a pad", ...exceededLimits];
}

export class EpisodeView {
  #pageData;
  #outcomeLabel = createElement("span.outcome");
  #causeLabel = createElement("p.cause");
  #components = [];
  #renderedKey;

  /**
   * @param {object} pageData The page's `outline` and `explanations`, and the episode's `task`.
   * @param {Episode} episode With no steps, the view only shows where a live episode will start.
   * @param {...Element} controls Elements to show below the scene.
   */
  constructor(pageData, episode, ...controls) {
    this.#pageData = pageData;
    this.episode = episode;
    const { task, explanations } = pageData;
    const title = episode.steps.length
      ? [createElement("b", {}, episode.policy_label), createElement("span.note", {}, describeShield(episode))]
      : createElement("b", {}, "Click the sky to place the lander");
    const stage = createElement("section.card.stage", {}, createElement("div.caption", {}, title, this.#outcomeLabel));
    const instructionLine = createInstructionLine();
    stage.append(instructionLine.element);
    if (task.lander) {
      this.canvas = createElement("canvas.sky", { role: "img", "aria-label": "The lander and the ground" });
      stage.append(createElement("div.scene", {}, this.canvas, this.#causeLabel), ...controls);
    }

    let panels = { below: [], beside: [{ element: createCard("Decision", createElement("p", {}, PLACEHOLDER)) }] };
    if (episode.steps.length) {
      const summary = task.lander ? createLanderReadouts(task, episode) : createPlantCharts(task, episode);
      stage.append(summary.element, createElement("p.note.legend", {}, summary.legend));
      panels = createPanels(task, episode, explanations);
      for (const { element } of [...panels.below, ...panels.beside]) element.dataset.policy = episode.policy_label;
      this.#components = [instructionLine, summary, ...panels.below, ...panels.beside];
    }
    if (task.lander) stage.append(createElement("p.note.legend.landing-rule", {}, task.lander.landing_rule));
    this.element = createElement(
      "div.episode",
      {},
      createElement(
        "div.column",
        {},
        stage,
        panels.below.map((panel) => panel.element),
      ),
      createElement(
        "div.column",
        {},
        panels.beside.map((panel) => panel.element),
      ),
    );
  }

  get task() {
    return this.#pageData.task;
  }

  #explainFailure() {
    const { episode, task } = this;
    const causes = episode.outcome === "crashed" ? findCrashCauses(task.lander, episode) : [];
    return causes.length
      ? `Crashed: ${causes.join("; ")}.`
      : (this.#pageData.explanations.outcomes[episode.outcome] ?? "");
  }

  /** Draw the episode at `time`, in steps. The panels are redrawn only if the step or the width has changed. */
  render(time, showsWholeMap) {
    const { episode, task } = this;
    if (this.canvas)
      this.toWorld = drawScene(this.canvas, this.#pageData.outline, task.lander, episode, time, showsWholeMap);
    const hasEnded = episode.hasEnded(time);
    this.#outcomeLabel.textContent = hasEnded ? formatOutcome(episode) : "";
    this.#outcomeLabel.className = `outcome ${episode.succeeded ? "succeeded" : "failed"}`;
    this.#causeLabel.textContent = hasEnded && task.lander && !episode.succeeded ? this.#explainFailure() : "";

    const stepIndex = episode.getStepIndex(time);
    const key = `${stepIndex},${this.element.clientWidth},${innerWidth}`;
    if (key === this.#renderedKey) return;
    this.#renderedKey = key;
    for (const component of this.#components) component.update(episode, stepIndex);
  }
}
