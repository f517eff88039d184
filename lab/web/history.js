// One episode's history features, as prompts/history_buffer.py computes them. The layout is from lab/static_student.py.

export class History {
  #layout;
  #rows = []; // row N is N steps ago: its measurements, and then the action that was executed in it
  #values;
  #sampleCounts;

  constructor(layout) {
    this.#layout = layout;
    this.#values = [...layout.initial_values];
    this.#sampleCounts = layout.rules.map((rule) => rule.initial_count);
  }

  /** Advance one step, and return the history features by name. `executedAction` led to the task's `features`. */
  computeFeatures(features, executedAction) {
    const { feature_names: featureNames, source_names: sourceNames, rules, row_count: rowCount } = this.#layout;
    const rows = this.#rows;
    rows[0]?.push(executedAction);
    rows.unshift(sourceNames.map((name) => features[name]));
    rows.splice(rowCount);
    for (const [index, rule] of rules.entries()) {
      const { column, lag } = rule;
      const delay = Math.min(rule.delay, rows[0][rule.delay_column] ?? rule.delay);
      if (rows.length === 1 && rule.starts_at_measurement) this.#values[index] = rows[0][column];
      if (rows.length <= lag + delay) continue;
      if (rule.is_conditional && !this.#layout.action_masks[index][rows[lag + delay].at(-1)]) continue;
      const sample = rule.is_change ? rows[lag - 1][column] - rows[lag][column] : rows[lag][column];
      const sampleCount = Math.min(this.#sampleCounts[index] + 1, rule.window);
      this.#sampleCounts[index] = sampleCount;
      this.#values[index] = (this.#values[index] * (sampleCount - 1) + sample) / sampleCount;
    }
    return Object.fromEntries(featureNames.map((name, index) => [name, this.#values[index]]));
  }
}
