"""The task-independent part of every beam-search teacher."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lunar_pilot.core.records import Floats, Ints, ObservationBatch, PolicyOutput, Transition
from lunar_pilot.teachers.estimation import StateEstimator


class EstimatorMixin:
    """Forwards `reset` and `observe_transition` to the component's own estimator."""

    is_network = False

    def __init__(self, estimator: StateEstimator) -> None:
        self.estimator = estimator

    def reset(self, contexts: Sequence[Any]) -> None:
        self.estimator.reset(contexts)

    def update_contexts(self, contexts: Sequence[Any]) -> None:
        """Recompute everything that `reset` derives from the contexts, and keep the estimator's state."""
        estimator = self.estimator
        self.estimator = copy.deepcopy(estimator)
        self.reset(contexts)
        self.estimator = estimator

    def observe_transition(self, transition: Transition) -> None:
        self.estimator.observe_transition(transition)


@dataclass(frozen=True)
class MpcConfig:
    conservative: bool = True  # False selects the published references and search
    adaptive: bool = True  # whether the thrust is estimated
    horizon: int = 15  # steps
    beam: int = 4  # nodes kept per beam
    switching: float = 0.0  # cost rate per unit of change in the action


class BeamMpc(EstimatorMixin, ABC):
    """A conservative configuration gives each first action its own beam, and selects the one with the lowest cost.

    A published configuration selects the best plan of a single beam. It searches again with each first action forced
    only if `returns_action_costs` is set.
    """

    def __init__(self, config: MpcConfig, estimator: StateEstimator, returns_action_costs: bool) -> None:
        super().__init__(estimator)
        self.config = config
        self._returns_action_costs = returns_action_costs

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        estimates = self.estimator.estimate_state(batch)
        costs = self.compute_action_costs(estimates, batch.env_indices, each_action=self.config.conservative)
        actions = costs.argmin(axis=1)
        if self.config.conservative:
            return PolicyOutput(actions, costs=costs)
        if not self._returns_action_costs:
            return PolicyOutput(actions)
        forced_costs = self.compute_action_costs(estimates, batch.env_indices, each_action=True)
        return PolicyOutput(actions, costs=np.where(np.isfinite(costs), costs, forced_costs))

    def predict_trajectories(self, batch: ObservationBatch) -> Floats:
        """Return the first two state variables along each best plan, shape (batch_size, horizon, 2)."""
        trajectories = np.empty((len(batch.env_indices), self.config.horizon, 2))
        estimates = self.estimator.estimate_state(batch)
        self.search_plans(estimates, batch.env_indices, self.config.conservative, trajectories)
        return trajectories

    def compute_action_costs(self, estimates: Floats, env_indices: Ints, *, each_action: bool) -> Floats:
        """Call `search_plans` without recording trajectories."""
        return self.search_plans(estimates, env_indices, each_action, np.empty((len(env_indices), 0, 2)))

    @abstractmethod
    def search_plans(self, estimates: Floats, env_indices: Ints, each_action: bool, trajectories: Floats, /) -> Floats:
        """Search from each state estimate.

        Args:
            estimates: From `estimator.estimate_state`, shape (batch_size, estimate_size).
            env_indices: The episode of each estimate, shape (batch_size,).
            each_action: Give each first action its own beam.
            trajectories: The output for `predict_trajectories`, shape (batch_size, horizon or 0, 2).
        Returns:
            The cost of the best plan under each first action, or infinity where the search kept none,
            shape (batch_size, action_count).
        """
