"""The arcade backup policy, and the assumptions under which the recover shield's guarantee holds."""

import math
from collections.abc import Sequence

import numpy as np

from lunar_pilot.core.jit import compile_inline, compile_kernel, run_in_threads
from lunar_pilot.core.records import Floats, Ints, ObservationBatch, PolicyOutput
from lunar_pilot.shield import arcade_backup as backup
from lunar_pilot.shield import arcade_check
from lunar_pilot.shield.arcade_backup import MIN_ENGINE_STRENGTH, MIN_TURN_STRENGTH, BackupParameters
from lunar_pilot.shield.arcade_estimator import (
    ERROR_SIGMA_COUNT,
    MAX_NOISE,
    PENDING_ACTION,
    STEADY_POSITION_SIGMA,
    BoundedErrorEstimator,
)
from lunar_pilot.shield.recover import BackupPolicy
from lunar_pilot.teachers.arcade.model import KinematicState, make_kinematic_state
from lunar_pilot.teachers.mpc import EstimatorMixin
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.maps import LENGTH_TOLERANCE, Pad, stack_terrain_segments
from lunar_pilot.worlds.arcade.physics import TILT, VX, VY, X, Y
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, ArcadeEpisodeContext

MIN_PAD_WIDTH = 17.0  # m, with exact sensors
PAD_WIDTH_PER_NOISE = 3.0  # m more for each unit of sensor noise
MAX_PAD_MARGIN = 2.0  # m between a touchdown and the edge of the pad's tolerance
PAD_MARGIN_FRACTION = 0.35  # of that tolerance, if that is less
TOUCHDOWN_TILT = 4.0  # degrees, the limit of the law's reference tilt near the pad
TOUCHDOWN_TILT_REDUCTION = 2.0  # degrees less for each unit of sensor noise, and for each step of delay


def _is_wide_enough(pad: Pad, noise: float) -> bool:
    return pad.right - pad.left + LENGTH_TOLERANCE >= MIN_PAD_WIDTH + PAD_WIDTH_PER_NOISE * min(noise, MAX_NOISE)


def describe_violated_assumption(config: ArcadeEpisodeConfig) -> str | None:
    """Return a sentence that names an assumption of the recover shield which `config` violates, or None."""
    if config.get_min_strength("engine") < MIN_ENGINE_STRENGTH:
        return f"The engine is weaker than x{MIN_ENGINE_STRENGTH:g}, the least that the recover shield assumes."
    if config.get_min_strength("turn") < MIN_TURN_STRENGTH:
        return f"The turn rate is lower than x{MIN_TURN_STRENGTH:g}, the least that the recover shield assumes."
    if config.noise > MAX_NOISE:
        return f"The sensor noise is above {MAX_NOISE:g}, the most that the recover shield assumes."
    if not _is_wide_enough(config.map.pads[config.pad], config.noise):
        return (
            f"The target pad is narrower than the recover shield needs ({MIN_PAD_WIDTH:g} m, plus"
            f" {PAD_WIDTH_PER_NOISE:g} m for each unit of sensor noise), so no action passes its check."
        )
    return None


def _compute_parameters(context: ArcadeEpisodeContext) -> BackupParameters:
    pad = context.target
    noise = min(context.noise, MAX_NOISE)
    margin = min(MAX_PAD_MARGIN, PAD_MARGIN_FRACTION * pad.tolerance)
    position_error = ERROR_SIGMA_COUNT * STEADY_POSITION_SIGMA * noise
    return BackupParameters(
        pad_centre=pad.centre,
        pad_height=pad.height,
        tolerance=max(pad.tolerance - math.hypot(margin, position_error), pad.tolerance / 4),
        touchdown_tilt=max(0.0, TOUCHDOWN_TILT - TOUCHDOWN_TILT_REDUCTION * (noise + context.delay)),
        delay=context.delay,
    )


@compile_inline
def _select_backup_action(
    state: KinematicState, pending_action: int, height_map: Floats, parameters: BackupParameters
) -> int:
    pending_turn, pending_throttle = physics.decode_action(pending_action)
    delayed_state = backup.compensate_delay(state, pending_turn, pending_throttle, parameters.delay)
    stop_x = backup.compute_stop_x(delayed_state)
    route_height = backup.look_up_route_height(height_map, state.x, stop_x)
    route_height = backup.limit_route_height(height_map, state.x, state.y, route_height)
    turn, throttle = backup.compute_controls(delayed_state, pending_turn, stop_x, route_height, parameters)
    return physics.encode_action(turn, throttle)


@compile_kernel
def _select_backup_actions(estimates: Floats, env_indices: Ints, height_maps: Floats, parameter_rows: Floats) -> Ints:
    actions = np.empty(len(env_indices), np.int64)
    for index, env_index in enumerate(env_indices):
        estimate = estimates[index]
        state = make_kinematic_state(estimate[X], estimate[Y], estimate[VX], estimate[VY], estimate[TILT])
        parameters = backup.load_parameters(parameter_rows[env_index])
        actions[index] = _select_backup_action(state, int(estimate[PENDING_ACTION]), height_maps[env_index], parameters)
    return actions


class ArcadeBackup(EstimatorMixin, BackupPolicy):
    """The policy `backup`, and the recover shield's check on `arcade`."""

    violation_names: Sequence[str] = arcade_check.VIOLATION_NAMES
    is_model_exact = True

    def __init__(self) -> None:
        super().__init__(BoundedErrorEstimator())

    def reset(self, contexts: Sequence[ArcadeEpisodeContext]) -> None:
        super().reset(contexts)
        terrains = stack_terrain_segments([context.map for context in contexts])
        self._height_maps = backup.build_height_maps(
            terrains, np.array([context.target.centre for context in contexts])
        )
        self._parameters = np.array([_compute_parameters(context) for context in contexts])
        self._can_pass = np.array([_is_wide_enough(context.target, context.noise) for context in contexts])

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        estimates = self.estimator.estimate_state(batch)
        return PolicyOutput(_select_backup_actions(estimates, batch.env_indices, self._height_maps, self._parameters))

    def check_recoverability(self, batch: ObservationBatch, batch_indices: Ints, actions: Ints) -> Ints:
        estimates = self.estimator.estimate_state(batch)[batch_indices]
        env_indices = batch.env_indices[batch_indices]
        codes = np.empty_like(env_indices)

        def check_slice(rows: slice) -> None:
            arcade_check.check_actions(
                estimates[rows], env_indices[rows], actions[rows], self._height_maps, self._parameters, codes[rows]
            )

        run_in_threads(check_slice, len(env_indices))
        return np.where(self._can_pass[env_indices], codes, arcade_check.TERRAIN)
