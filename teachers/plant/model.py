"""A user's model, compiled on first use, and evaluated on batches."""

import warnings
from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import Any, Literal

import numba
import numpy as np

from lunar_pilot.core.errors import InputError, wrap_user_errors
from lunar_pilot.core.jit import compile_kernel, run_in_threads
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.records import Actions, Floats
from lunar_pilot.teachers.plant import signatures
from lunar_pilot.teachers.plant.native import NativeFunction, call_native
from lunar_pilot.teachers.plant.spec import PlantSpec
from lunar_pilot.teachers.plant.translation import FunctionTranslator, compile_function

# "stage" is `step`, `cost` and `safe` in one call, for planners.
type FunctionName = Literal["step", "safe", "stage", "backup"]

UNSAFE_STEP_COST = signatures.UNSAFE_STEP_COST
MAX_ENUMERATED_ACTIONS = 4096
_BUILDERS = {
    "step": signatures.build_step,
    "safe": signatures.build_safe,
    "stage": signatures.build_stage,
    "backup": signatures.build_backup,
}


def to_action_rows(actions: Actions) -> Floats:
    """Copy codec actions to the form that kernels take, shape (batch_size, action_size)."""
    return (actions if actions.ndim == 2 else actions[:, None]).astype(np.float64, order="C")


@compile_kernel
def _map_rows(address: int, states: Floats, actions: Floats, strengths: Floats, outputs: Floats) -> Floats:
    results = np.empty(len(states))
    for row in range(len(states)):
        results[row] = call_native(address, states[row], actions[row], strengths[row], outputs[row])
    return results


@compile_kernel
def _sum_plan_costs(address: int, state_estimates: Floats, plans: Floats, field_count: int, costs: Floats) -> bool:
    state = np.empty(field_count)
    for row in range(len(plans)):
        strengths = state_estimates[row, field_count:]
        for sample in range(plans.shape[1]):
            for index in range(field_count):
                state[index] = state_estimates[row, index]
            costs[row, sample] = 0.0
            for step in range(plans.shape[2]):
                step_cost = call_native(address, state, plans[row, sample, step], strengths, state)
                if step_cost < 0:
                    return False
                costs[row, sample] += step_cost
    return True


class PlantModel:
    """Evaluates the user's functions on codec actions. It can be pickled, and then compiles again.

    Attributes:
        spec: The functions and their declared bounds.
        is_adaptive: Whether `step` takes the strength.
        action_size: The number of values in a codec action.
        revision: Increases whenever `recompile_if_stale` finds that the functions have changed.
    """

    def __init__(self, spec: PlantSpec) -> None:
        """Call each of the user's functions once, in Python, and raise InputError if one is unusable."""
        self.spec = spec
        self.action_size = np.size(spec.noop_action)
        self.revision = 0
        self._discard_functions()
        with wrap_user_errors("the model"):
            self.is_adaptive = signatures.accepts_strength(spec.step, 2)
            signatures.validate_functions(spec)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_functions": {}, "_translators": []}

    def _discard_functions(self) -> None:
        self._functions: dict[FunctionName, NativeFunction] = {}
        # Of compiled functions only. One that runs in Python reads its globals itself, and may write to them.
        self._translators: list[FunctionTranslator] = []

    def recompile_if_stale(self) -> None:
        """Compile again if a global or attribute that the functions read has changed. Call this between episodes."""
        if any(translator.is_stale() for translator in self._translators):
            self._discard_functions()
            self.revision += 1

    @cached_property
    def action_table(self) -> Floats:
        """Every codec action of a non-continuous plant, last part fastest. Shape (action_count, action_size)."""
        if self.spec.action_values is not None:
            return np.arange(len(self.spec.action_values), dtype=float)[:, None]
        option_counts = np.rint(self.spec.action_high - self.spec.action_low + 1).astype(int).tolist()
        if np.prod(option_counts, dtype=float) > MAX_ENUMERATED_ACTIONS:
            raise InputError(f"actions: option counts {option_counts} give over {MAX_ENUMERATED_ACTIONS} combinations")
        return np.array(list(product(*map(range, option_counts))), dtype=float)

    def get_function(self, name: FunctionName) -> NativeFunction:
        """Return one of the user's functions for `call_native`, compiled if numba can compile it."""
        if name not in self._functions:
            self._functions[name] = self._compile_function(name)
        return self._functions[name]

    def _get_sizes(self, name: FunctionName) -> tuple[int, int, int, int]:
        field_count = len(self.spec.field_names)
        output_size = {"safe": 0, "backup": len(self.spec.action_low)}.get(name, field_count)
        return field_count, self.action_size, len(self.spec.fault_names), output_size

    def _compile_function(self, name: FunctionName) -> NativeFunction:
        errors = []
        for translator in (FunctionTranslator(), FunctionTranslator(returns_arrays=True)):
            try:
                with warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
                    function = _BUILDERS[name](self.spec, translator.translate_callable, compile_function)
                    native_function = NativeFunction(function, self._get_sizes(name), is_compiled=True)
            except Exception as error:  # numba rejects unsupported code with many exception types.
                errors.append(str(error))
            else:
                self._translators.append(translator)
                return native_function
        cause = next((line for line in errors[0].splitlines() if line and not line.startswith("Failed in")), "")
        subject = "the model" if name == "stage" else f"`{name}`"
        log_info(f"numba can't compile {subject}, so it runs in Python, about 100 times slower: {cause}")
        return self._create_python_function(name)

    def _create_python_function(self, name: FunctionName) -> NativeFunction:
        function = _BUILDERS[name](self.spec, signatures.keep_function, signatures.keep_function)
        return NativeFunction(function, self._get_sizes(name), is_compiled=False)

    def raise_pending_interrupt(self) -> None:
        """Raise the KeyboardInterrupt that arrived while a kernel was running one of the functions in Python."""
        for function in self._functions.values():
            if not function.is_compiled:
                function.raise_pending_interrupt()

    def run_planner(self, run_kernel: Callable[[int], bool]) -> None:
        """Call `run_kernel` with the address of the stage function. It returns False if a stage cost was negative.

        Compiled code loses the exception, so a failed kernel runs again in Python, to raise it with the user's line.
        """
        function = self.get_function("stage")
        if run_kernel(function.address):
            return
        function.raise_pending_interrupt()
        function = self._create_python_function("stage")
        run_kernel(function.address)
        function.raise_pending_interrupt()
        if error := function.pop_error():
            with wrap_user_errors("the model"):
                raise error

    def compute_plan_costs(self, state_estimates: Floats, plans: Floats) -> Floats:
        """Sum the cost of each sequence of actions, with UNSAFE_STEP_COST for each step outside the safe set.

        Args:
            state_estimates: Each row is a state and then its strengths, shape (batch_size, field_count + fault_count).
            plans: Shape (batch_size, sample_count, horizon, action_size).
        Returns:
            Shape (batch_size, sample_count).
        """
        state_estimates = np.ascontiguousarray(state_estimates, dtype=float)
        plans = np.ascontiguousarray(plans, dtype=float)
        costs = np.empty(plans.shape[:2])
        field_count = len(self.spec.field_names)

        def sum_costs(rows: slice) -> None:
            self.run_planner(
                lambda address: _sum_plan_costs(address, state_estimates[rows], plans[rows], field_count, costs[rows])
            )

        self.get_function("stage")  # Compile before the threads start.
        run_in_threads(sum_costs, len(plans))
        return costs

    def _call_on_rows(self, name: FunctionName, states: Floats, actions: Any, strengths: Any) -> tuple[Floats, Floats]:
        """Return the function's results and outputs. `actions` and `strengths` may be scalars, for all rows."""
        _, action_size, fault_count, output_size = self._get_sizes(name)
        action_rows = np.empty((len(states), action_size))
        action_rows[:] = np.reshape(actions, (-1, action_size)) if np.ndim(actions) else actions
        strength_rows = np.empty((len(states), fault_count))
        strength_rows[:] = strengths
        outputs = np.empty((len(states), output_size))
        function = self.get_function(name)
        results = _map_rows(function.address, np.array(states, float, order="C"), action_rows, strength_rows, outputs)
        function.raise_pending_interrupt()
        return results, outputs

    def predict_states(self, states: Floats, actions: Actions, strengths: Floats | float) -> Floats:
        """Apply `step` to each row.

        Args:
            states: Shape (batch_size, field_count).
            actions: Codec actions, shape (batch_size, *action_shape), or one action for all rows.
            strengths: Broadcasts to (batch_size, fault_count).
        Returns:
            Shape (batch_size, field_count). A row is NaN where `step` raised or gave a value that is not finite.
        """
        results, next_states = self._call_on_rows("step", states, actions, strengths)
        next_states[results < 0] = np.nan
        return next_states

    def compute_margins(self, states: Floats) -> Floats:
        """Apply `safe` to each row. Returns shape (batch_size,): negative outside, and 1 or -1 for a truth value."""
        return self._call_on_rows("safe", states, 0.0, 1.0)[0]

    def call_backup(self, states: Floats) -> Floats:
        """Apply the user's `backup` to each row, at full strength. Returns shape (batch_size, part_count)."""
        return self._call_on_rows("backup", states, 0.0, 1.0)[1]
