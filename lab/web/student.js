// Exported students as policies of the static page. Their data comes from lab/static_student.py.
import { History } from "./history.js";
import { loadProgram } from "./program.js";

// Multiply the questions' answers, each padded to the largest option count. The last question varies fastest.
function computeJoint(paddedProbabilities, optionCounts) {
  const stride = Math.max(...optionCounts);
  return optionCounts
    .map((optionCount, index) => paddedProbabilities.slice(index * stride, index * stride + optionCount))
    .reduce((joint, answer) => joint.flatMap((left) => answer.map((right) => left * right)));
}

function createStudentPolicy(student) {
  let runProgram;
  return {
    createHistory: () => student.history && new History(student.history),
    selectAction(features) {
      runProgram ??= loadProgram(student.program);
      const outputs = runProgram(student.features.map((name) => features[name]));
      return {
        action: outputs.action[0],
        probabilities: computeJoint(outputs.probabilities, student.option_counts),
        prompt: outputs.token_ids?.map((tokenId) => student.phrases[tokenId]).join(student.separator),
      };
    },
  };
}

export const createStudentPolicies = (students) =>
  Object.fromEntries(Object.entries(students).map(([name, student]) => [name, createStudentPolicy(student)]));
