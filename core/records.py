"""The records that pass between simulator, policies and shield. Arrays have one row per active episode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Actions = NDArray[Any]  # shape (batch_size, *action_shape): see core/actions.py
FeatureMap = Mapping[str, NDArray[Any]]

HINT = "hint"  # the feature that holds another policy's action; a student that reads it does not act alone
SUCCESS_OUTCOME = "landed"  # the stored `outcome` of a successful episode, on every task
NO_ACTION = -1  # the index that a policy returns when it has no action


@dataclass(frozen=True)
class ObservationBatch:
    """The inputs of a policy at one step."""

    env_indices: Ints  # indices into the episodes passed to `reset`, shape (batch_size,)
    observation: Floats  # shape (batch_size, observation_size)
    features: FeatureMap = field(default_factory=dict)  # each of shape (batch_size,)
    render_frames: Callable[[Ints], NDArray[np.float32]] | None = None  # if the simulator can render


@dataclass(frozen=True)
class PolicyOutput:
    action: Actions
    probabilities: Floats | None = None  # as `ActionCodec.decode_answers` returns them
    costs: Floats | None = None  # the best plan's cost after each first action, shape (batch_size, action_count)
    prompts: Sequence[str] | None = None
    diagnostics: FeatureMap | None = None  # other values to record, by name


@dataclass(frozen=True)
class Transition:
    """The executed actions, and the observations that followed."""

    env_indices: Ints
    action: Actions
    observation: Floats
    done: Bools
    reward: Floats | None = None


@dataclass(frozen=True)
class ShieldOutput:
    action: Actions  # to execute
    reason: NDArray[np.object_]  # why the proposed action was not accepted, or None
    source: NDArray[np.object_]  # who chose the action: "pilot", "teacher", "backup", ...


@dataclass(frozen=True)
class ControllerOutput:
    """The teacher's, the proposed and the executed actions at one step."""

    batch: ObservationBatch
    teacher_output: PolicyOutput | None
    policy_output: PolicyOutput
    shield_output: ShieldOutput
    seconds: Mapping[str, float]  # wall time of "pilot", "teacher" and "shield", for the whole batch


@dataclass(frozen=True)
class StepRecord(ControllerOutput):
    """One step of every active episode."""

    step: int
    transition: Transition


def split_columns(names: Sequence[str], matrix: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Name the first columns of `matrix`. Indexing is several times faster than iterating over a small array."""
    return {name: matrix[:, index] for index, name in enumerate(names)}


def compute_regret(action_costs: NDArray[Any], teacher_actions: NDArray[Any]) -> Floats:
    """Compute how much more each action costs than the teacher's.

    A beam search can miss a plan that a forced first action finds, so the difference is floored at zero.

    Args:
        action_costs: Shape (batch_size, action_count).
        teacher_actions: Action indices, shape (batch_size,).
    Returns:
        Shape (batch_size, action_count).
    """
    regret: Floats = np.maximum(0.0, action_costs - np.take_along_axis(action_costs, teacher_actions[:, None], axis=1))
    return regret
