// The box in which the user types an instruction, and the line that shows an episode's current one.
import { createElement } from "./dom.js";

const MAX_LENGTH = 300; // as MAX_SENTENCE_LENGTH in students/reader/reader.py

/** Return the form element. `onSubmit` gets each sentence. */
export function createInstructionForm(onSubmit) {
  const input = createElement("input", {
    type: "text",
    name: "instruction",
    "aria-label": "Instruction",
    placeholder: "Type an instruction, such as: land on the left pad, quickly",
    maxlength: MAX_LENGTH,
    autocomplete: "off",
    required: "",
  });
  const submitText = (event) => {
    event.preventDefault();
    onSubmit(input.value);
    input.select();
  };
  return createElement("form.instruction", { onsubmit: submitText }, input, createElement("button", {}, "Send"));
}

/** Return a component that shows the last of `episode.instructions` that was given by the current step. */
export function createInstructionLine() {
  const element = createElement("p.instruction-line");
  const update = (episode, stepIndex) => {
    const instruction = episode.instructions?.findLast(({ step }) => step <= stepIndex);
    element.textContent = instruction ? `“${instruction.text}” means ${instruction.meaning}` : "";
  };
  return { element, update };
}
