// One episode's steps. A replay supplies them all at once, and a live episode a few at a time.
// Time is counted in steps, and is fractional between two of them. lab/frames.py defines the columns.

export class Episode {
  steps = [];
  vetoSteps = [];
  faultStep = null;
  /** The episodes that are shown side by side, this one included. */
  peers = [this];

  constructor(message) {
    this.append(message);
  }

  /** Add the message's columns as rows, so that the column "feature:x" becomes `step.feature.x`. */
  append({ steps: columns = { executed: [] }, ...properties }) {
    Object.assign(this, properties);
    const columnEntries = Object.entries(columns).map(([key, values]) => [key.split(/:(.*)/s), values]);
    for (const rowIndex of columns.executed.keys()) {
      const step = { feature: {}, diagnostic: {}, strength: {} };
      for (const [[group, name], values] of columnEntries) {
        if (name) step[group][name] = values[rowIndex];
        else step[group] = values[rowIndex];
      }
      if (step.vetoed) this.vetoSteps.push(this.steps.length);
      if (Object.values(step.strength).some((percent) => percent < 100)) this.faultStep ??= this.steps.length;
      this.steps.push(step);
    }
  }

  getStepIndex(time) {
    return Math.min(Math.floor(time), this.steps.length - 1);
  }

  hasEnded(time) {
    return Boolean(this.outcome) && time >= this.steps.length;
  }

  /** Return the lander's {x, y, tilt} at `time`, interpolated between steps. */
  getPose(time) {
    const start = this.steps[Math.floor(time)] ?? this.final_state;
    const end = this.steps[Math.floor(time) + 1] ?? this.final_state;
    const fraction = time % 1;
    const rotation = end.tilt - start.tilt;
    return {
      x: start.x + fraction * (end.x - start.x),
      y: start.y + fraction * (end.y - start.y),
      tilt: start.tilt + fraction * (rotation - 360 * Math.round(rotation / 360)),
    };
  }
}
