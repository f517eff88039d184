// The live lab's page. lab/live.py defines the messages that it exchanges with the server.
import { createElement } from "./dom.js";
import { Episode } from "./episode.js";
import { EpisodeView } from "./episode_view.js";
import { SettingsForm } from "./form.js";
import { createInstructionForm } from "./instruction.js";
import { createKeyboardInput } from "./keyboard.js";
import { Player } from "./player.js";

const READY_STATUS = "Ready to launch. Choose the pilot “keyboard” to fly by hand.";
const SCENE_FIELDS = ["task", "map", "seed"];
const START_FIELDS = ["x", "y", "vx", "vy", "tilt", "pad"];
const START_CLEARANCE_SIZES = 8; // above the ground, for a start that a new map would bury

/** Return the highest ground within `radius` of `x`. */
function getGroundHeight(ground, x, radius) {
  const heights = ground.slice(1).flatMap(([x1, y1], index) => {
    const [x0, y0] = ground[index];
    const overlap = [Math.max(x0, x - radius), Math.min(x1, x + radius)];
    return overlap[0] <= overlap[1] ? overlap.map((end) => y0 + ((y1 - y0) * (end - x0)) / (x1 - x0)) : [];
  });
  return Math.max(...heights);
}

export class LiveLab {
  #pageData;
  #sendRequest;
  #form;
  #scene;
  #episode = null;
  #keyboardAbort = null;
  #player = new Player();
  #status = createElement("p.note", { role: "status" });
  #cutButton = createElement(
    "button.danger",
    { type: "button", disabled: "", title: "Reduce the thrust to “Thrust left”", onclick: () => this.#injectFault() },
    "Cut the engine now",
  );
  #toolbar = createElement(
    "div.toolbar",
    {},
    createElement("button.primary", { form: "settings" }, "Launch"),
    this.#cutButton,
    createElement("button", { type: "button", onclick: () => this.#showStart() }, "New start"),
    this.#status,
  );
  #instructionForm = createInstructionForm((text) => this.#sendInstruction(text));

  /**
   * @param {object} pageData The JSON embedded in the page.
   * @param {function} connect Takes the handler of server messages, and returns the function that sends a request.
   */
  constructor(pageData, connect) {
    this.#pageData = pageData;
    this.#form = new SettingsForm(pageData.catalog);
    this.#sendRequest = connect((message) => this.#handleMessage(message));
    this.#form.element.addEventListener("change", ({ target }) => this.#handleChange(target));
    this.#form.element.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#sendRequest({ type: "launch", ...this.#form.getSettings() });
    });
    const layout = createElement("div.lab", {}, this.#form.element);
    this.#player.stage.before(layout);
    layout.append(createElement("div.workspace", {}, this.#toolbar, this.#instructionForm, this.#player.stage));
    this.#requestScene();
  }

  get #task() {
    return this.#form.catalogEntry.task;
  }

  #createView(episode, ...controls) {
    return new EpisodeView({ ...this.#pageData, task: this.#task }, episode, ...controls);
  }

  #setStatus(text, isError = false) {
    this.#status.textContent = isError ? `✕ ${text}` : text;
    this.#status.classList.toggle("error", isError);
  }

  #setRunning(isRunning) {
    this.#keyboardAbort?.abort();
    this.#keyboardAbort = isRunning ? new AbortController() : null;
    this.#player.isLive = isRunning;
    this.#cutButton.disabled = !isRunning;
  }

  #handleChange(input) {
    if (SCENE_FIELDS.includes(input.name)) this.#requestScene();
    else if (START_FIELDS.includes(input.name)) this.#showStart();
  }

  /** Instruct the running episode, or else launch one, with a pilot that follows instructions. */
  #sendInstruction(text) {
    const { inputs, catalogEntry, element } = this.#form;
    if (this.#player.isLive) {
      this.#sendRequest({ type: "instruct", text });
    } else {
      if (!catalogEntry.instructed_policies.includes(this.#form.getSettings().pilot)) {
        inputs.pilot.value = catalogEntry.instructed_policies[0];
        element.dispatchEvent(new Event("change"));
      }
      if (!element.reportValidity()) return;
      this.#sendRequest({ type: "launch", ...this.#form.getSettings(), instruction: text });
    }
    this.#setStatus("Reading the instruction. The first one also loads the sentence encoder.");
  }

  #showInstruction({ instruction, target }) {
    this.#episode.instructions.push(instruction);
    this.#episode.scene.target = target;
    this.#setStatus(`Read as ${instruction.meaning}.`);
  }

  #requestScene() {
    this.#instructionForm.hidden = !this.#form.catalogEntry.instructed_policies.length;
    if (!this.#form.inputs.seed.checkValidity())
      return this.#setStatus("“Seed” must be a whole number from 0 to 2147483648.", true);
    const { task, map, seed } = this.#form.getSettings();
    this.#sendRequest({ type: "scene", task, map, seed });
  }

  #injectFault() {
    const input = this.#form.inputs.strength;
    if (!input.checkValidity()) return this.#setStatus("“Thrust left” must be a number from 0 to 1.", true);
    this.#sendRequest({ type: "cut", strength: input.valueAsNumber });
  }

  #setScene(scene) {
    this.#scene = scene;
    const { x, y, pad } = this.#form.getSettings();
    const { size } = this.#task.lander;
    const groundHeight = getGroundHeight(scene.ground, x, size);
    if (y <= groundHeight) {
      this.#form.inputs.y.value = Math.floor(
        Math.min(groundHeight + START_CLEARANCE_SIZES * size, scene.ceiling - size),
      );
    }
    this.#form.setOptions("pad", [...scene.pads.keys()], pad);
    this.#showStart();
  }

  /** Stop any running episode, and show where the next one starts. */
  #showStart() {
    if (!this.#scene) return;
    this.#sendRequest({ type: "stop" });
    this.#setRunning(false);
    this.#episode = null;
    const { pad, ...start } = this.#form.getSettings();
    const view = this.#createView(new Episode({ scene: { ...this.#scene, target: pad }, final_state: start }));
    view.element.classList.add("placing");
    view.canvas.addEventListener("click", ({ offsetX, offsetY }) => {
      const [x, y] = view.toWorld([offsetX, offsetY]);
      this.#form.inputs.x.value = x.toFixed(1);
      this.#form.inputs.y.value = y.toFixed(1);
      this.#showStart();
    });
    this.#player.loadViews([view]);
    this.#setStatus(READY_STATUS);
  }

  #showRunningEpisode() {
    const episode = this.#episode;
    this.#setRunning(true);
    const sendAction = (action) => this.#sendRequest({ type: "keys", action });
    const controls =
      episode.policy_label === "keyboard"
        ? [createKeyboardInput(this.#task.lander.flames, sendAction, this.#keyboardAbort.signal)]
        : [];
    this.#player.loadViews([this.#createView(episode, ...controls)]);
    this.#player.setSpeed(episode.pace);
    this.#player.setPlaying(true);
    if (!episode.instructions?.length) this.#setStatus("In flight.");
    if (!this.#instructionForm.contains(document.activeElement)) document.activeElement.blur();
    // On a narrow screen the form is above the scene, which the playback bar would then cover.
    if (this.#toolbar.offsetTop > this.#form.element.offsetTop) this.#toolbar.scrollIntoView({ block: "start" });
  }

  #appendSteps(message) {
    const episode = this.#episode;
    const isFirstMessage = !episode.steps.length;
    episode.append(message);
    if (isFirstMessage) this.#showRunningEpisode();
    if (!episode.outcome) return;
    this.#setRunning(false);
    const vetoText = episode.shield === "off" ? "" : ` Vetoes: ${episode.vetoSteps.length}.`;
    this.#setStatus(`The flight is over: ${episode.outcome}.${vetoText}`);
  }

  #handleMessage({ type, ...message }) {
    switch (type) {
      case "scene":
        this.#setScene(message.scene);
        break;
      case "begin":
        this.#setRunning(false);
        this.#episode = new Episode(message);
        break;
      case "steps":
        if (this.#episode) this.#appendSteps(message);
        break;
      case "instruction":
        if (this.#episode) this.#showInstruction(message);
        break;
      case "fault":
        this.#setStatus(`The engine is down to ${Math.round(100 * message.strength)}%. The pilot is not told.`);
        break;
      case "error":
        if (!message.is_running) this.#setRunning(false);
        this.#setStatus(message.message, true);
    }
  }
}
