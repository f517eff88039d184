"""Action codecs: the only code that depends on whether actions are discrete or continuous.

An array of actions has shape (batch_size, *action_shape). A student answers with one softmax per option group.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from lunar_pilot.core.answers import compute_joint, compute_marginals, compute_soft_labels
from lunar_pilot.core.decoding import decode_expectations, decode_modes
from lunar_pilot.core.episode import EpisodeRngs
from lunar_pilot.core.records import NO_ACTION, Actions, Bools, Floats, Ints
from lunar_pilot.core.validation import Record

CONTINUOUS_TOLERANCE = 0.05  # fraction of an actuator's range within which two actions count as the same
MIN_PERTURBATION = 0.1  # the smallest amplitude of exploration noise, as a fraction of the largest


class Actuator(Record, frozen=True):
    """One continuous input. A student's options for it are `level_count` evenly spaced values from low to high."""

    name: str
    unit: str = ""
    low: float
    high: float
    level_count: int = Field(default=3, ge=2, le=32)

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"actuator {self.name}: low={self.low:g} must be less than high={self.high:g}")
        return self


def are_equal(first: Actions, second: Actions) -> Bools:
    """Compare two arrays of actions exactly. Returns shape (batch_size,)."""
    equal: Bools = first == second
    return equal if equal.ndim == 1 else np.asarray(equal.all(axis=1))


def select_where(mask: Bools, if_true: Actions, if_false: Actions) -> Actions:
    """Choose between two arrays of actions. `mask` has shape (batch_size,)."""
    return np.where(mask if if_true.ndim == 1 else mask[:, None], if_true, if_false)


def is_valid(actions: Actions) -> Bools:
    """Return False where a policy gave no action: NO_ACTION for indices, or NaN for values. Shape (batch_size,)."""
    valid: Bools = np.isfinite(actions) if actions.dtype.kind == "f" else actions != NO_ACTION
    return valid if valid.ndim == 1 else np.asarray(valid.all(axis=1))


def are_all_valid(actions: Actions) -> bool:
    """Return `is_valid(actions).all()`, without NumPy's reductions, which cost microseconds even for one row."""
    values = actions.ravel().tolist()
    return all(map(math.isfinite, values)) if actions.dtype.kind == "f" else NO_ACTION not in values


class ActionCodec(ABC):
    """Encodes actions as a student's targets, decodes its answers, and compares actions."""

    names: tuple[str, ...]  # of each action, part or actuator
    dtype: ClassVar[type[np.generic]] = np.int64
    is_discrete: ClassVar[bool] = False  # whether an action is one index into `names`
    is_continuous: ClassVar[bool] = False
    is_valid = staticmethod(is_valid)

    @property
    @abstractmethod
    def option_counts(self) -> tuple[int, ...]:
        """The size of each option group."""

    @property
    @abstractmethod
    def noop_action(self) -> Any:
        """The action that is nearest to doing nothing, shape `action_shape`."""

    @property
    def action_shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    @property
    def invalid_action(self) -> NDArray[Any]:
        """What a policy returns when it has no action, shape `action_shape`."""
        return np.full(self.action_shape, np.nan if self.is_continuous else NO_ACTION, self.dtype)

    @abstractmethod
    def get_option_indices(self, actions: Actions) -> list[Ints]:
        """For each group, the option that is nearest to each action, shape (batch_size,)."""

    @cached_property
    def _group_offsets(self) -> Ints:
        return np.cumsum([0, *self.option_counts])

    @abstractmethod
    def decode_probabilities(self, probabilities: Floats) -> tuple[Actions, Floats]:
        """As `decode_answers`, from all groups end to end, shape (batch_size, sum(option_counts))."""

    def decode_answers(self, group_probabilities: list[Floats]) -> tuple[Actions, Floats]:
        """Convert a student's answers to actions.

        Args:
            group_probabilities: One array per group, shape (batch_size, option_count).
        Returns:
            The actions, which are invalid where a probability is not finite, and the probabilities as they are
            recorded, shape (batch_size, column_count). `split_probabilities` inverts the latter.
        """
        return self.decode_probabilities(np.concatenate(group_probabilities, axis=1, dtype=np.float64))

    @abstractmethod
    def sample_actions(self, rngs: EpisodeRngs, env_indices: Ints) -> Actions:
        """Draw one uniformly random action from each selected episode's RNG."""

    def encode_targets(
        self, teacher_actions: Actions, action_costs: NDArray[Any] | None, label_temperature_scale: float
    ) -> list[Floats]:
        """Convert a teacher's actions to training targets.

        Args:
            teacher_actions: Valid actions, shape (batch_size, *action_shape).
            action_costs: Shape (batch_size, action_count), if the teacher gives a cost for each discrete action.
            label_temperature_scale: The softness of labels made from costs. 0 gives one-hot labels.
        Returns:
            One array of probabilities per group, shape (batch_size, option_count).
        """
        groups = zip(self.option_counts, self.get_option_indices(teacher_actions), strict=True)
        return [np.eye(option_count)[option_indices] for option_count, option_indices in groups]

    def perturb_actions(self, actions: Actions, rngs: EpisodeRngs, env_indices: Ints) -> Actions:
        """Draw an exploratory replacement for each of `actions`."""
        return self.sample_actions(rngs, env_indices)

    def split_probabilities(self, probabilities: NDArray[Any]) -> list[Floats]:
        """Convert recorded probabilities to one array per group, shape (batch_size, option_count)."""
        return self.split_groups(probabilities)

    def split_groups(self, values: NDArray[Any]) -> list[Floats]:
        """Split shape (batch_size, sum(option_counts)) into one view per group."""
        return [values[:, start:stop] for start, stop in pairwise(self._group_offsets.tolist())]

    def actions_differ(self, first: Actions, second: Actions) -> Bools:
        """Return whether two arrays of actions disagree, shape (batch_size,). Continuous ones have a tolerance."""
        return ~are_equal(first, second)


@dataclass(frozen=True)
class DiscreteCodec(ActionCodec):
    """An action is an index into `names`. It counts through the questions' options, last question fastest."""

    names: tuple[str, ...]
    noop_index: int = 0
    question_sizes: tuple[int, ...] = ()  # default: one question with every action
    is_discrete: ClassVar[bool] = True

    @property
    def option_counts(self) -> tuple[int, ...]:
        return self.question_sizes or (len(self.names),)

    @property
    def noop_action(self) -> int:
        return self.noop_index

    @property
    def action_shape(self) -> tuple[int, ...]:
        return ()

    def get_option_indices(self, actions: Actions) -> list[Ints]:
        return list(np.unravel_index(actions, self.option_counts))

    def encode_targets(
        self, teacher_actions: Actions, action_costs: NDArray[Any] | None, label_temperature_scale: float
    ) -> list[Floats]:
        if action_costs is None or not label_temperature_scale:
            return super().encode_targets(teacher_actions, None, 0.0)
        return compute_soft_labels(teacher_actions, action_costs, self.option_counts, label_temperature_scale)

    @cached_property
    def _joint_offsets(self) -> Ints:
        return np.array([0, math.prod(self.option_counts)])

    def decode_probabilities(self, probabilities: Floats) -> tuple[Actions, Floats]:
        if len(self.question_sizes) > 1:
            probabilities = compute_joint(self.split_groups(probabilities))
        actions = np.empty(len(probabilities), np.int64)
        decode_modes(probabilities, self._joint_offsets, actions)
        return actions, probabilities

    def split_probabilities(self, probabilities: NDArray[Any]) -> list[Floats]:
        return compute_marginals(probabilities, self.option_counts)

    def sample_actions(self, rngs: EpisodeRngs, env_indices: Ints) -> Actions:
        return (rngs.sample_uniform(env_indices) * len(self.names)).astype(np.int64)


@dataclass(frozen=True)
class MultiDiscreteCodec(ActionCodec):
    """An action is one option index for each part in `names`, and each part is one question."""

    names: tuple[str, ...]
    option_names: tuple[tuple[str, ...], ...]  # for each part

    @property
    def option_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.option_names))

    @property
    def noop_action(self) -> Ints:
        return np.zeros(self.action_shape, np.int64)

    def get_option_indices(self, actions: Actions) -> list[Ints]:
        return list(actions.T)

    def decode_probabilities(self, probabilities: Floats) -> tuple[Actions, Floats]:
        actions = np.empty((len(probabilities), len(self.names)), np.int64)
        decode_modes(probabilities, self._group_offsets, actions.ravel())
        return actions, probabilities

    def sample_actions(self, rngs: EpisodeRngs, env_indices: Ints) -> Actions:
        return (rngs.sample_uniform(env_indices, self.action_shape) * self.option_counts).astype(np.int64)


@dataclass(frozen=True)
class ContinuousCodec(ActionCodec):
    """An action is one value for each actuator. Labels are two-hot, and an answer decodes to its expectation."""

    actuators: tuple[Actuator, ...]
    dtype: ClassVar[type[np.generic]] = np.float64
    is_continuous: ClassVar[bool] = True

    @cached_property
    def names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(actuator.name for actuator in self.actuators)

    @cached_property
    def low(self) -> Floats:
        return np.array([actuator.low for actuator in self.actuators])

    @cached_property
    def high(self) -> Floats:
        return np.array([actuator.high for actuator in self.actuators])

    @cached_property
    def levels(self) -> list[Floats]:
        """For each actuator, the value of each option."""
        return [np.linspace(actuator.low, actuator.high, actuator.level_count) for actuator in self.actuators]

    @cached_property
    def option_counts(self) -> tuple[int, ...]:
        return tuple(actuator.level_count for actuator in self.actuators)

    @property
    def noop_action(self) -> Floats:
        return np.clip(np.zeros(self.action_shape), self.low, self.high)

    @cached_property
    def _all_levels(self) -> Floats:
        return np.concatenate(self.levels)

    def _compute_level_positions(self, actions: Actions) -> Floats:
        fractions = np.clip((actions - self.low) / (self.high - self.low), 0, 1)
        positions: Floats = fractions * (np.array(self.option_counts) - 1)
        return positions

    def get_option_indices(self, actions: Actions) -> list[Ints]:
        return list(np.rint(self._compute_level_positions(actions)).astype(np.int64).T)

    def encode_targets(
        self, teacher_actions: Actions, action_costs: NDArray[Any] | None, label_temperature_scale: float
    ) -> list[Floats]:
        groups = zip(self.option_counts, self._compute_level_positions(teacher_actions).T, strict=True)
        return [np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(count))) for count, positions in groups]

    def decode_probabilities(self, probabilities: Floats) -> tuple[Actions, Floats]:
        actions = np.empty((len(probabilities), len(self.actuators)))
        decode_expectations(probabilities, self._group_offsets, self._all_levels, actions)
        return actions, probabilities

    def sample_actions(self, rngs: EpisodeRngs, env_indices: Ints) -> Actions:
        actions: Actions = self.low + rngs.sample_uniform(env_indices, self.action_shape) * (self.high - self.low)
        return actions

    def perturb_actions(self, actions: Actions, rngs: EpisodeRngs, env_indices: Ints) -> Actions:
        """Add noise whose amplitude is log-uniform, because the scale that suits the plant is unknown."""
        amplitudes = MIN_PERTURBATION ** rngs.sample_uniform(env_indices, (1,))
        noise = amplitudes * (self.sample_actions(rngs, env_indices) - (self.low + self.high) / 2)
        perturbed: Actions = np.clip(actions + noise, self.low, self.high)
        return perturbed

    def actions_differ(self, first: Actions, second: Actions) -> Bools:
        is_close = np.abs(first - second) <= CONTINUOUS_TOLERANCE * (self.high - self.low)
        return ~np.asarray(is_close.all(axis=1))
