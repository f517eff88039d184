// The live lab's settings. The field names are the keys of lab/live.py's StartEpisodeRequest.
import { createElement } from "./dom.js";
import { SPEEDS } from "./player.js";

const MAX_SEED = 2 ** 31;
const NUMBER = { type: "number", step: "any", required: "" };
// By group and field name: the label, and an input's attributes. A field with no attributes is a select.
const FIELD_GROUPS = {
  Control: { pilot: ["Pilot"], shield: ["Shield"], pace: ["Speed"] },
  World: { task: ["Task"], map: ["Map"], pad: ["Pad"], seed: ["Seed", { ...NUMBER, min: 0, max: MAX_SEED, step: 1 }] },
  Start: {
    x: ["x (m)", NUMBER],
    y: ["y (m)", NUMBER],
    tilt: ["Tilt right (°)", { ...NUMBER, min: -180, max: 180 }],
    vx: ["vx (m/s)", { ...NUMBER, min: -50, max: 50 }],
    vy: ["vy (m/s)", { ...NUMBER, min: -50, max: 50 }],
  },
  "Engine fault": {
    strength: ["Thrust left (0 to 1)", { ...NUMBER, min: 0, max: 1 }],
    fault_at: ["Schedule at (s)", { type: "number", step: "any", min: 0, placeholder: "never" }],
  },
};

export class SettingsForm {
  inputs = {};
  #catalog;
  #optionValues = {};
  #description = createElement("p.note.description");

  /** @param {object[]} catalog For each task: its description, the available options and the default settings. */
  constructor(catalog) {
    this.#catalog = catalog;
    const fieldsets = Object.entries(FIELD_GROUPS).map(([legend, fields]) =>
      createElement(
        "fieldset",
        {},
        createElement("legend", {}, legend),
        Object.entries(fields).map(([name, field]) => this.#createField(name, ...field)),
      ),
    );
    fieldsets[0].append(this.#description);
    this.element = createElement("form.card", { id: "settings", onchange: () => this.#refresh() }, fieldsets);
    // This runs before the listeners on the form, so they read the new task's defaults.
    this.inputs.task.addEventListener("change", () => this.#resetToDefaults());
    this.setOptions(
      "task",
      catalog.map((entry) => entry.task.name),
    );
    this.setOptions("pace", SPEEDS, 1);
    this.#resetToDefaults();
  }

  #createField(name, label, attributes) {
    this.inputs[name] = createElement(attributes ? "input" : "select", { name, ...attributes });
    return createElement("label", {}, label, this.inputs[name]);
  }

  get catalogEntry() {
    return this.#catalog[this.inputs.task.selectedIndex];
  }

  setOptions(name, values, selectedValue) {
    const select = this.inputs[name];
    this.#optionValues[name] = values;
    select.replaceChildren(...values.map((value) => createElement("option", {}, String(value))));
    select.selectedIndex = Math.max(0, values.indexOf(selectedValue));
    select.parentNode.hidden = values.length < 2;
  }

  #resetToDefaults() {
    const { policies, shields, maps, defaults } = this.catalogEntry;
    this.setOptions(
      "pilot",
      policies.map(({ name }) => name),
    );
    this.setOptions(
      "shield",
      shields.map(({ name }) => name),
    );
    this.setOptions("map", maps);
    this.setOptions("pad", [defaults.pad]);
    for (const input of this.element.querySelectorAll("input")) input.value = defaults[input.name] ?? "";
    this.#refresh();
  }

  #refresh() {
    const { policies, shields, seeded_maps: seededMaps } = this.catalogEntry;
    const { pilot, shield, seed } = this.inputs;
    // The browser does not validate a disabled field, so a hidden seed cannot block the launch.
    seed.disabled = !seededMaps.includes(this.getSettings().map);
    seed.parentNode.hidden = seed.disabled;
    this.#description.textContent = `${policies[pilot.selectedIndex].description} ${shields[shield.selectedIndex].description}`;
  }

  /** Return every enabled field's value. An empty number is null. */
  getSettings() {
    const getValue = (input) => {
      if (input.matches("select")) return this.#optionValues[input.name][input.selectedIndex];
      return input.value === "" ? null : input.valueAsNumber;
    };
    const enabledInputs = Object.values(this.inputs).filter((input) => !input.disabled);
    return Object.fromEntries(enabledInputs.map((input) => [input.name, getValue(input)]));
  }
}
