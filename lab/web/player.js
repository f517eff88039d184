// The playback clock that the episode views share, with its controls and shortcuts. Time is counted in steps.
import { Painter } from "./canvas.js";
import { createButton, createElement } from "./dom.js";

export const SPEEDS = [0.25, 0.5, 1, 2, 4, 8, 16];
const SHORTCUT_HELP =
  "Space: play or pause. ← →: one decision, or ten with Shift. Home, End. F: the fault. V: the next veto. + −: speed. M: whole map.";
const SLIDER_INSET_PIXELS = 8; // half the width of the slider's thumb
const MAX_LIVE_LAG_SECONDS = 0.15;
const MIN_LIVE_LAG_STEPS = 1.2;
const MAX_CLOCK_DECIMALS = 6;

/** Return the number of decimals that tells consecutive steps of `stepSeconds` apart. */
function countClockDecimals(stepSeconds) {
  const [, decimals = ""] = String(Number(stepSeconds.toPrecision(2))).split(".");
  return Math.min(Math.max(1, decimals.length), MAX_CLOCK_DECIMALS);
}

export class Player {
  /** While a live episode runs, playback follows it and the controls are disabled. */
  isLive = false;
  stage = createElement("main");
  #views = [];
  #time = 0;
  #isPlaying = false;
  #showsWholeMap = false;
  #animationFrame;
  #hasPointerFocus = false;
  #keysHeldWhileLive = new Set();

  #playButton = createElement("button.primary", { type: "button", onclick: () => this.setPlaying(!this.#isPlaying) });
  #backButton = createButton("‹", "Previous decision", () => this.#stepBy(-1));
  #forwardButton = createButton("›", "Next decision", () => this.#stepBy(1));
  #faultButton = createButton("▼ Fault", "Jump to the fault", () => this.#seek(this.#faultStep));
  #vetoButton = createButton("✕ Veto", "Jump to the next veto", () => this.#seekNextVeto());
  #mapButton = createButton("Map", "Show the whole map", () => this.#toggleWholeMap());
  #speedSelect = createElement(
    "select",
    { "aria-label": "Playback speed" },
    SPEEDS.map((speed) => createElement("option", { value: speed }, `${speed}×`)),
  );
  #slider = createElement("input", {
    type: "range",
    "aria-label": "Time",
    min: 0,
    oninput: () => this.#seek(Number(this.#slider.value)),
  });
  #markerCanvas = createElement("canvas", { "aria-hidden": true });
  #clock = createElement("span.clock");
  #help = createElement("p.note.shortcuts", { hidden: "" }, SHORTCUT_HELP);
  #transport = createElement(
    "div.transport",
    { hidden: "" },
    [this.#playButton, this.#backButton, this.#forwardButton, this.#speedSelect],
    [this.#faultButton, this.#vetoButton, this.#mapButton],
    createElement("div.timeline", {}, this.#markerCanvas, this.#slider),
    this.#clock,
  );

  constructor() {
    this.setSpeed(1);
    document.body.append(this.stage, this.#transport, this.#help);
    addEventListener("pointerdown", () => (this.#hasPointerFocus = true));
    addEventListener("keydown", (event) => this.#handleKeyDown(event));
    addEventListener("keyup", ({ key }) => this.#keysHeldWhileLive.delete(key));
    addEventListener("blur", () => this.#keysHeldWhileLive.clear());
    addEventListener("resize", () => this.#render());
  }

  /** Show `views` side by side, paused at the first step. */
  loadViews(views) {
    this.#views = views;
    for (const episode of this.#episodes) episode.peers = this.#episodes;
    this.stage.classList.toggle("pair", views.length > 1);
    this.stage.replaceChildren(...views.map((view) => view.element));
    this.#transport.hidden = !this.#stepCount;
    this.#help.hidden = !this.#stepCount;
    this.#mapButton.hidden = !views[0]?.canvas;
    this.#seek(0);
  }

  setSpeed(speed) {
    this.#speedSelect.value = speed;
  }

  setPlaying(isPlaying) {
    if (isPlaying && !this.isLive && this.#time >= this.#stepCount) this.#time = 0;
    this.#isPlaying = isPlaying;
    cancelAnimationFrame(this.#animationFrame);
    if (isPlaying) this.#requestFrame(performance.now());
    this.#render();
  }

  get #episodes() {
    return this.#views.map((view) => view.episode);
  }

  get #stepCount() {
    return Math.max(0, ...this.#episodes.map((episode) => episode.steps.length));
  }

  get #stepSeconds() {
    return this.#views[0].task.step_seconds;
  }

  get #faultStep() {
    return this.#episodes.find((episode) => episode.faultStep !== null)?.faultStep;
  }

  get #vetoSteps() {
    return this.#episodes.flatMap((episode) => episode.vetoSteps);
  }

  #seek(time) {
    this.#time = Math.max(0, Math.min(time, this.#stepCount));
    this.setPlaying(false);
  }

  #stepBy(stepCount) {
    this.#seek(Math.floor(this.#time) + stepCount);
  }

  /** Wraps around after the last veto. */
  #seekNextVeto() {
    const vetoSteps = this.#vetoSteps.toSorted((first, second) => first - second);
    this.#seek(vetoSteps.find((stepIndex) => stepIndex > this.#time) ?? vetoSteps[0]);
  }

  #toggleWholeMap() {
    this.#showsWholeMap = !this.#showsWholeMap;
    this.#render();
  }

  #changeSpeed(indexOffset) {
    this.setSpeed(SPEEDS[this.#speedSelect.selectedIndex + indexOffset] ?? this.#speedSelect.value);
  }

  #requestFrame(previousMs) {
    this.#animationFrame = requestAnimationFrame(() => {
      const nowMs = performance.now();
      const stepsPerSecond = this.#speedSelect.value / this.#stepSeconds;
      this.#time = Math.min(this.#time + ((nowMs - previousMs) / 1000) * stepsPerSecond, this.#stepCount);
      if (this.isLive) {
        const maxLagSteps = Math.max(MIN_LIVE_LAG_STEPS, MAX_LIVE_LAG_SECONDS * stepsPerSecond);
        this.#time = Math.max(this.#time, this.#stepCount - maxLagSteps);
      }
      this.#isPlaying = this.isLive || this.#time < this.#stepCount;
      if (this.#isPlaying) this.#requestFrame(nowMs);
      this.#render();
    });
  }

  /** Form fields keep their keys, and so does a control reached with Tab. A clicked control does not. */
  #isKeyForControl({ target, key }) {
    if (target.matches("form :is(select, input)")) return true;
    return !this.#hasPointerFocus && (target.matches("select") || (key === " " && target.matches("button")));
  }

  #handleKeyDown(event) {
    if (event.key === "Tab") this.#hasPointerFocus = false;
    if (this.isLive) this.#keysHeldWhileLive.add(event.key);
    // A steering key that is still down at touchdown auto-repeats, and must not seek.
    if (this.#keysHeldWhileLive.has(event.key)) return;
    if (!this.#stepCount || this.#isKeyForControl(event) || event.ctrlKey || event.metaKey || event.altKey) return;
    const stride = event.shiftKey ? 10 : 1;
    const handler = {
      " ": () => this.#playButton.click(),
      arrowleft: () => this.#stepBy(-stride),
      arrowright: () => this.#stepBy(stride),
      home: () => this.#seek(0),
      end: () => this.#seek(this.#stepCount),
      f: () => this.#faultButton.click(),
      v: () => this.#vetoButton.click(),
      m: () => this.#mapButton.click(),
      "+": () => this.#changeSpeed(1),
      "=": () => this.#changeSpeed(1),
      "-": () => this.#changeSpeed(-1),
    }[event.key.toLowerCase()];
    if (!handler) return;
    event.preventDefault();
    // Some browsers activate a focused button when Space is released, even after preventDefault.
    if (this.#hasPointerFocus) event.target.blur();
    handler();
  }

  #render() {
    if (!this.#views.length) return;
    const stepCount = this.#stepCount;
    const vetoSteps = this.#vetoSteps;
    for (const view of this.#views) view.render(this.#time, this.#showsWholeMap || !stepCount);

    const formatSeconds = (steps) => (steps * this.#stepSeconds).toFixed(countClockDecimals(this.#stepSeconds));
    this.#clock.textContent = `${formatSeconds(this.#time)} / ${formatSeconds(stepCount)} s`;
    this.#playButton.textContent = this.#isPlaying ? "Pause" : "Play";
    this.#mapButton.setAttribute("aria-pressed", this.#showsWholeMap);
    Object.assign(this.#slider, { max: stepCount, value: Math.floor(this.#time) });
    for (const control of [this.#playButton, this.#backButton, this.#forwardButton, this.#speedSelect, this.#slider]) {
      control.disabled = this.isLive;
    }
    this.#faultButton.disabled = this.isLive || this.#faultStep === undefined;
    this.#vetoButton.disabled = this.isLive || !vetoSteps.length;

    const painter = new Painter(this.#markerCanvas);
    const toX = (stepIndex) =>
      SLIDER_INSET_PIXELS + ((painter.width - 2 * SLIDER_INSET_PIXELS) * stepIndex) / stepCount;
    for (const stepIndex of vetoSteps) painter.drawSegment(toX(stepIndex), 7, toX(stepIndex), 13, "red", 1);
    if (this.#faultStep !== undefined) painter.drawFaultMarker(toX(this.#faultStep), 7, 6);
  }
}
