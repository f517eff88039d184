"""MPC with OSQP: it plans fractional engine duties, and converts them to on/off pulses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np
import osqp
from scipy import sparse

from lunar_pilot.core.episode import EpisodeContext
from lunar_pilot.core.records import Bools, Floats, Ints, ObservationBatch, PolicyOutput, Transition
from lunar_pilot.teachers.gym import condense
from lunar_pilot.teachers.gym.backup import select_backup_actions
from lunar_pilot.teachers.gym.condense import DUTY_COUNT, ENGINE_COUNT, QpObjective
from lunar_pilot.teachers.gym.estimator import GymStateEstimator, get_ground_contacts
from lunar_pilot.teachers.gym.guidance import CONSERVATIVE_GUIDANCE, PUBLISHED_GUIDANCE
from lunar_pilot.teachers.gym.planner import ACTION_COUNT
from lunar_pilot.teachers.gym.recovery import NO_OVERRIDE, RecoveryPlanner, select_published_overrides
from lunar_pilot.teachers.interrupts import forward_osqp_interrupts
from lunar_pilot.teachers.mpc import EstimatorMixin

SOLVED_STATUSES = ("solved", "solved inaccurate")
SOLVER_DIAGNOSTICS = ("iterations", "primal_residual", "dual_residual", "slack", "failed")
COMMON_SOLVER_SETTINGS = {"verbose": False, "polishing": False, "adaptive_rho": False}
MAX_PULSE_ERROR = 2.0  # pulses. It prevents windup while a shield overrides the plan.
ONE_HOT_ACTIONS = np.eye(ACTION_COUNT)


@dataclass(frozen=True)
class QpConfig:
    objective: QpObjective
    solver_settings: Mapping[str, float]  # keyword arguments of `osqp.OSQP.setup`
    published: bool = False  # use the published estimator, and no recovery planner
    adaptive: bool = True


_PUBLISHED_OBJECTIVE = QpObjective(
    guidance=PUBLISHED_GUIDANCE._replace(max_climb_rate=0.5, touchdown_descent_rate=0.3, braking_thrust_fraction=1e3),
    state_weights=(0.3, 0.2, 0.5, 5.0, 25.0, 2.0),
    terminal_weight=5.0,
    tracks_guidance=False,
)
_PUBLISHED_SETTINGS = {"eps_abs": 1e-4, "eps_rel": 1e-4, "max_iter": 4000, "rho": 0.1}
QP_CONFIGS = {
    "qp": QpConfig(
        QpObjective(CONSERVATIVE_GUIDANCE, (1.0, 0.2, 1.0, 5.0, 15.0, 2.0), terminal_weight=5.0, tracks_guidance=True),
        {"eps_abs": 1e-3, "eps_rel": 1e-3, "max_iter": 1000, "rho": 1.0, "check_termination": 5, "scaling": 0},
    ),
    "qp-published": QpConfig(_PUBLISHED_OBJECTIVE, _PUBLISHED_SETTINGS, published=True),
    "qp-fixed": QpConfig(_PUBLISHED_OBJECTIVE, _PUBLISHED_SETTINGS, published=True, adaptive=False),
}


class _SparsityPattern:
    """Extracts the same entries from a dense matrix at every step, including those that are zero."""

    def __init__(self, mask: Bools) -> None:
        self._pattern = sparse.csc_matrix(mask, dtype=float)
        columns, rows = mask.T.nonzero()
        self._flat_indices = np.ravel_multi_index((rows, columns), mask.shape)

    def extract_values(self, matrix: Floats) -> Floats:
        return matrix.take(self._flat_indices)

    def build_matrix(self, values: Floats) -> Any:
        return sparse.csc_matrix((values, self._pattern.indices, self._pattern.indptr), self._pattern.shape)


class QpMpc(EstimatorMixin):
    """If a solve fails, the backup law selects that step's action, and the episode gets a new solver."""

    def __init__(self, config: QpConfig) -> None:
        super().__init__(GymStateEstimator(published=config.published, adaptive=config.adaptive))
        self._config = config
        self._program = condense.create_program()
        self._hessian_pattern, self._constraint_pattern = map(_SparsityPattern, condense.build_sparsity_masks())

    @override
    def reset(self, contexts: Sequence[EpisodeContext]) -> None:
        super().reset(contexts)
        forward_osqp_interrupts()
        # A solver keeps internal state besides its warm start, so episodes never share one.
        self._solvers: dict[int, Any] = {}
        self._recovery_planner = RecoveryPlanner(len(contexts))
        self._pulse_errors = np.zeros((len(contexts), ACTION_COUNT))

    def _solve_program(self, env_index: int, state_estimate: Floats) -> Any:
        program = self._program
        condense.update_program(program, state_estimate, self._config.objective)
        hessian_values = self._hessian_pattern.extract_values(program.hessian)
        constraint_values = self._constraint_pattern.extract_values(program.constraints)
        if solver := self._solvers.get(env_index):
            solver.update(Px=hessian_values, Ax=constraint_values, q=program.gradient, l=program.lower_bounds)
        else:
            solver = self._solvers[env_index] = osqp.OSQP(algebra="builtin")
            solver.setup(
                self._hessian_pattern.build_matrix(hessian_values),
                program.gradient,
                self._constraint_pattern.build_matrix(constraint_values),
                program.lower_bounds,
                program.upper_bounds,
                **{**COMMON_SOLVER_SETTINGS, **self._config.solver_settings},
            )
        return solver.solve(raise_error=False)

    def _modulate_pulses(self, env_indices: Ints, fractions: Floats, is_planned: Bools) -> tuple[Ints, Floats]:
        """Return each episode's action and remaining allocation error, by sigma-delta modulation.

        Each action accumulates its fraction, and the largest sum is selected. `observe_transition` subtracts 1 from
        the executed action's sum.
        """
        pulse_errors = self._pulse_errors[env_indices] * is_planned[:, None] + fractions
        self._pulse_errors[env_indices] = pulse_errors
        actions = pulse_errors.argmax(axis=1)
        return actions, np.abs(pulse_errors - ONE_HOT_ACTIONS[actions]).max(axis=1)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        """Solve one program per episode that has no override. The output includes the solver's diagnostics."""
        state_estimates = self.estimator.estimate_state(batch)
        if self._config.published:
            overrides = select_published_overrides(state_estimates)
        else:
            overrides = self._recovery_planner.select_override_actions(state_estimates, batch.env_indices)
        is_overridden = overrides != NO_OVERRIDE
        is_grounded = get_ground_contacts(state_estimates)
        statuses = np.where(is_grounded, "grounded", "rescue").astype(object)
        diagnostics = {name: np.zeros(len(overrides)) for name in SOLVER_DIAGNOSTICS}
        diagnostics["rescued"] = 1.0 * (is_overridden & ~is_grounded)
        fractions = ONE_HOT_ACTIONS[np.where(is_overridden, overrides, select_backup_actions(state_estimates))]

        for batch_index in np.flatnonzero(~is_overridden):
            env_index = int(batch.env_indices[batch_index])
            result = self._solve_program(env_index, state_estimates[batch_index])
            statuses[batch_index] = result.info.status
            diagnostics["iterations"][batch_index] = result.info.iter
            # An unsolved problem can return finite values, and a NaN would corrupt the next solve's warm start.
            if result.info.status in SOLVED_STATUSES and np.isfinite(result.x).all():
                fractions[batch_index] = _compute_action_fractions(result.x)
                diagnostics["primal_residual"][batch_index] = result.info.prim_res
                diagnostics["dual_residual"][batch_index] = result.info.dual_res
                diagnostics["slack"][batch_index] = max(0.0, result.x[DUTY_COUNT:].max())
            else:
                diagnostics["failed"][batch_index] = 1
                del self._solvers[env_index]

        # `np.isin` on strings can discard a KeyboardInterrupt.
        is_planned = np.array([status in SOLVED_STATUSES for status in statuses])
        actions, errors = self._modulate_pulses(batch.env_indices, fractions, is_planned)
        return PolicyOutput(
            actions, diagnostics={"fractions": fractions, "allocation_error": errors, "status": statuses, **diagnostics}
        )

    @override
    def observe_transition(self, transition: Transition) -> None:
        super().observe_transition(transition)
        self._pulse_errors[transition.env_indices, transition.action] -= 1
        self._pulse_errors.clip(-MAX_PULSE_ERROR, MAX_PULSE_ERROR, out=self._pulse_errors)


def _compute_action_fractions(solution: Floats) -> tuple[float, ...]:
    """Return the fraction of the first block for each action, in the order of ACTION_NAMES."""
    duties = solution[:ENGINE_COUNT].clip(0, 1)
    duties /= max(1.0, duties.sum())
    return 1 - duties.sum(), *duties
