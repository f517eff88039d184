// A time series over a whole episode, with a cursor at the current step.
import { Painter } from "./canvas.js";
import { createElement, formatNumber } from "./dom.js";

const MIN_AXIS_PIXELS = 52;
const LABEL_GAP_PIXELS = 6;
const PADDING_PIXELS = 8;

function computeRange(episodes, series, includedValues) {
  let low = Math.min(...includedValues);
  let high = Math.max(...includedValues);
  for (const step of episodes.flatMap((episode) => episode.steps)) {
    for (const { getValue } of series) {
      const value = getValue(step);
      if (!Number.isFinite(value)) continue;
      low = Math.min(low, value);
      high = Math.max(high, value);
    }
  }
  return low <= high ? [low, high] : [0, 0];
}

/**
 * Create a chart.
 * @param {string} label The accessible name.
 * @param {Array<{getValue: function(object): number, color: string, dashes?: number[]}>} series Drawn in order.
 * @param {number[]} options.includedValues Values that the vertical axis must span.
 * @param {number[]} options.limits Safe limits, drawn as horizontal lines.
 * @param {boolean} options.marksVetoes Whether to draw a tick at each veto.
 */
export function createChart(label, series, { includedValues = [], limits = [], marksVetoes = false } = {}) {
  const canvas = createElement("canvas.chart", { role: "img", "aria-label": label });

  function draw(episode, stepIndex) {
    const painter = new Painter(canvas);
    // Episodes that are shown side by side share both axes.
    const [low, high] = computeRange(episode.peers, series, [...includedValues, ...limits]);
    const stepCount = Math.max(...episode.peers.map((peer) => peer.steps.length));
    const digitCount = [3, 4, 5, 6].find((count) => formatNumber(low, count) !== formatNumber(high, count)) ?? 3;
    const ticks = [...new Set([low, high])].map((value) => ({ value, text: formatNumber(value, digitCount) }));
    const labelWidths = ticks.map(({ text }) => Math.ceil(painter.measureText(text)) + LABEL_GAP_PIXELS);
    const axisWidth = Math.max(MIN_AXIS_PIXELS, ...labelWidths);
    const toX = (index) => axisWidth + ((painter.width - axisWidth - 2) * index) / Math.max(1, stepCount - 1);
    const toFraction = (value) => (high > low ? (high - value) / (high - low) : 0.5);
    const toY = (value) => PADDING_PIXELS + (painter.height - 2 * PADDING_PIXELS) * toFraction(value);

    for (const { value, text } of ticks) {
      painter.drawSegment(axisWidth, toY(value), painter.width, toY(value), "line", 1);
      painter.drawText(text, axisWidth - LABEL_GAP_PIXELS, toY(value) + 4, "soft", "right");
    }
    for (const limit of limits) painter.drawSegment(axisWidth, toY(limit), painter.width, toY(limit), "red", 1, [8, 4]);
    for (const index of marksVetoes ? episode.vetoSteps : []) {
      painter.drawSegment(toX(index), painter.height - 5, toX(index), painter.height, "red", 1);
    }
    if (episode.faultStep !== null) painter.drawFaultMarker(toX(episode.faultStep), 4, 4.5);
    for (const { getValue, color, dashes } of series) {
      const points = episode.steps.map((step, index) => [toX(index), toY(getValue(step) ?? NaN)]);
      painter.drawLine(points, color, 1.5, dashes);
    }
    painter.drawSegment(toX(stepIndex), 0, toX(stepIndex), painter.height, "ink", 1);
  }

  return { canvas, draw };
}
