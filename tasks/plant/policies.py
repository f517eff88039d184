"""The teachers of a plant, by name, and the random policy that explores it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lunar_pilot.core.actions import ActionCodec, ContinuousCodec, select_where
from lunar_pilot.core.episode import EpisodeRngs
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.records import ObservationBatch, PolicyOutput
from lunar_pilot.tasks.plant.validation import ValidatedPlant
from lunar_pilot.tasks.task import override_mpc_config
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.mpc import MpcConfig
from lunar_pilot.teachers.plant.adapter import UserTeacher, UserTeacherAdapter
from lunar_pilot.teachers.plant.estimator import PlantEstimator
from lunar_pilot.teachers.plant.mpc import PlantMpc
from lunar_pilot.teachers.plant.sampling_mpc import SamplingMpc

MAX_HOLD_STEPS = 15


def list_teacher_names(plant: ValidatedPlant) -> tuple[str, ...]:
    """List the plant's teachers. The first is the default."""
    has_mpc = plant.definition.cost is not None and (plant.codec.is_discrete or plant.codec.is_continuous)
    return ("teacher",) * (plant.teacher is not None) + ("mpc",) * has_mpc


def create_teacher(plant: ValidatedPlant, name: str, options: TeacherOptions, returns_action_costs: bool) -> Policy:
    if options.switching:
        raise InputError("--switching is for the task arcade")
    if name == "mpc" and plant.model:
        config = MpcConfig(horizon=plant.parameters.horizon, beam=plant.parameters.beam)
        config = override_mpc_config(config, options)
        if not plant.codec.is_continuous:
            return PlantMpc(plant.model, config)
        if options.beam:
            raise InputError("--beam is for discrete actions: the MPC for `actuators` takes only --horizon")
        return SamplingMpc(plant.model, config.horizon)
    if plant.teacher is None:
        raise InputError(f"{plant.definition} has no teacher: give a `teacher`, or a model (`step` and `cost`)")
    return _create_adapter(plant, plant.teacher)


def adapt_user_policy(plant: ValidatedPlant, policy: Any) -> Policy:
    """Wrap anything that `Plant.teacher` accepts as a policy."""
    return _create_adapter(plant, plant.wrap_teacher(policy))


def _create_adapter(plant: ValidatedPlant, teacher: UserTeacher) -> Policy:
    estimator = PlantEstimator(plant.model) if plant.model and teacher.nominal_strength is not None else None
    return UserTeacherAdapter(teacher, estimator)


class HeldRandomPolicy(Policy):
    """Holds each random action for 1 to MAX_HOLD_STEPS steps. Half of the continuous ones are at their bounds."""

    def __init__(self, codec: ActionCodec) -> None:
        self._codec = codec

    def reset(self, contexts: Sequence[Any]) -> None:
        self._rngs = EpisodeRngs("held", contexts)
        self._actions = np.zeros((len(contexts), *self._codec.action_shape), self._codec.dtype)
        self._remaining_steps = np.zeros(len(contexts), np.int64)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        codec = self._codec
        expired = batch.env_indices[self._remaining_steps[batch.env_indices] == 0]
        if len(expired):
            actions = codec.sample_actions(self._rngs, expired)
            if isinstance(codec, ContinuousCodec):
                nearest_bounds = np.where(2 * actions < codec.low + codec.high, codec.low, codec.high)
                actions = select_where(self._rngs.sample_uniform(expired) < 0.5, nearest_bounds, actions)
            self._actions[expired] = actions
            self._remaining_steps[expired] = 1 + MAX_HOLD_STEPS * self._rngs.sample_uniform(expired)
        self._remaining_steps[batch.env_indices] -= 1
        return PolicyOutput(self._actions[batch.env_indices])
