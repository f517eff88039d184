// Executes a lowered ONNX graph for one row. students/graph/program.py defines the instructions.

function evaluatePolynomial(coefficients, argument) {
  let result = 0;
  for (const coefficient of coefficients) result = result * argument + coefficient;
  return result;
}

const createStridedOperator = (combine) => (output, first, second, instruction) => {
  const { row_count: rowCount, column_count: columnCount } = instruction;
  for (let row = 0; row < rowCount; row++) {
    for (let column = 0; column < columnCount; column++) {
      output[row * instruction.output_row_stride + column] = combine(
        first[row * instruction.first_row_stride + column * instruction.first_column_stride],
        second[row * instruction.second_row_stride + column * instruction.second_column_stride],
      );
    }
  }
};

const createUnaryOperator = (transform) => (output, first, _, instruction) =>
  output.set(first.subarray(0, instruction.column_count).map(transform));

// `transformRow` returns an array, and the arrays of all rows are stored end to end.
const createRowOperator = (transformRow) => (output, first, second, instruction) => {
  const { row_count: rowCount, column_count: columnCount } = instruction;
  for (let row = 0; row < rowCount; row++) {
    const result = transformRow(first.subarray(row * columnCount, (row + 1) * columnCount), second);
    output.set(result, row * result.length);
  }
};

function multiplyMatrices(output, left, right, { row_count: rowCount, column_count: columnCount, depth }) {
  for (let row = 0; row < rowCount; row++) {
    for (let column = 0; column < columnCount; column++) {
      let sum = 0;
      for (let index = 0; index < depth; index++) sum += left[row * depth + index] * right[index * columnCount + column];
      output[row * columnCount + column] = sum;
    }
  }
}

function gatherRows(output, table, indices, instruction) {
  const { row_count: rowCount, column_count: columnCount, depth: indexCount } = instruction;
  for (let row = 0; row < rowCount; row++) {
    for (let index = 0; index < indexCount; index++) {
      const start = row * instruction.first_row_stride + indices[index] * columnCount;
      output.set(table.subarray(start, start + columnCount), (row * indexCount + index) * columnCount);
    }
  }
}

const computeSum = (values) => values.reduce((sum, value) => sum + value, 0);

function createOperators({ GELU_INPUT_LIMIT, GELU_NUMERATOR, GELU_DENOMINATOR, LAYER_NORM_EPSILON }) {
  return {
    COPY: createStridedOperator((left) => left),
    ADD: createStridedOperator((left, right) => left + right),
    MUL: createStridedOperator((left, right) => left * right),
    MAX: createStridedOperator(Math.max),
    MIN: createStridedOperator(Math.min),
    GREATER: createStridedOperator((left, right) => Number(left > right)),
    ABS: createUnaryOperator(Math.abs),
    ASINH: createUnaryOperator(Math.asinh),
    GELU: createUnaryOperator((value) => {
      const clipped = Math.min(Math.max(value, -GELU_INPUT_LIMIT), GELU_INPUT_LIMIT);
      const square = clipped * clipped;
      const ratio = evaluatePolynomial(GELU_NUMERATOR, square) / evaluatePolynomial(GELU_DENOMINATOR, square);
      return value * (clipped * ratio + 0.5);
    }),
    RELU: createUnaryOperator((value) => Math.max(value, 0)),
    SIGMOID: createUnaryOperator((value) => 1 / (1 + Math.exp(-value))),
    ARGMAX: createRowOperator((values) => [values.indexOf(Math.max(...values))]),
    LAYER_NORM: createRowOperator((values, parameters) => {
      const mean = computeSum(values) / values.length;
      const variance = computeSum(values.map((value) => (value - mean) ** 2)) / values.length;
      const scale = 1 / Math.sqrt(variance + LAYER_NORM_EPSILON);
      return values.map((value, index) => (value - mean) * scale * parameters[index] + parameters[values.length + index]);
    }),
    SOFTMAX: createRowOperator((logits) => {
      const maximum = Math.max(...logits);
      const exponentials = logits.map((logit) => Math.exp(logit - maximum));
      const total = computeSum(exponentials);
      return exponentials.map((exponential) => exponential / total);
    }),
    MATMUL: multiplyMatrices,
    GATHER: gatherRows,
  };
}

// `program` is the result of `serialize_program` in lab/static_student.py.
// Returns a function from the input's elements to each output's elements, by name.
export function loadProgram(program) {
  const constants = new Float32Array(Uint8Array.fromBase64(program.constants).buffer);
  const scratch = new Float32Array(program.scratch_size);
  const operators = createOperators(program.operator_constants);
  const resolveAddress = (address) => (address >= 0 ? scratch.subarray(address) : constants.subarray(~address));
  return (input) => {
    resolveAddress(program.input.address).set(input);
    for (const instruction of program.instructions) {
      const operands = [instruction.output, instruction.first, instruction.second].map(resolveAddress);
      operators[instruction.opcode](...operands, instruction);
    }
    const readTensor = ({ address, size }) => [...resolveAddress(address).subarray(0, size)];
    return Object.fromEntries(Object.entries(program.outputs).map(([name, tensor]) => [name, readTensor(tensor)]));
  };
}
