"""Builds a `PlantSpec` and its transition samples from plain functions, without a Gymnasium environment."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from lunar_pilot.core.actions import select_where
from lunar_pilot.core.episode import EpisodeContext
from lunar_pilot.core.records import ObservationBatch, PolicyOutput, Transition
from lunar_pilot.teachers.plant.model import PlantModel
from lunar_pilot.teachers.plant.spec import PlantSpec, TransitionSamples


def create_spec(step, example_state, low=(-1.0,), high=(1.0,), **overrides):
    """Return a spec for a continuous plant, or for a discrete one if `overrides` has `action_values`."""
    is_continuous = "action_values" not in overrides
    defaults = {
        "cost": None,
        "safe": None,
        "backup": None,
        "field_names": tuple(f"x{index}" for index in range(len(example_state))),
        "action_values": None,
        "is_continuous": is_continuous,
        "noop_action": np.clip(0.0, low, high) if is_continuous else np.array(0),
        "fault_names": ("engine",),
        "has_named_faults": False,
        "worst_strengths": np.ones(1),
        "noise_std": np.zeros(len(example_state)),
        "delay_steps": 0,
        "setpoint_bounds": {},
        "step_seconds": 0.1,
    }
    bounds = {"action_low": np.array(low, float), "action_high": np.array(high, float)}
    return PlantSpec(step=step, example_state=np.array(example_state, float), **bounds, **defaults | overrides)


@dataclass
class MockPlant:
    """A batched simulator of `spec`, with noise, delay and faults written independently of the product's.

    Attributes:
        spec: What the shield is told.
        start_bounds: The low and high initial state.
        true_step: The true dynamics, if they are not `spec.step`.
        disturbance_bounds: A uniform disturbance of up to this size is added to each field at each step.
    """

    spec: PlantSpec
    start_bounds: tuple
    true_step: Callable | None = None
    disturbance_bounds: tuple | float = 0.0

    def __post_init__(self):
        self.model = PlantModel(self.spec)
        self._true_model = PlantModel(replace(self.spec, step=self.true_step)) if self.true_step else self.model

    def sample_actions(self, rng, count):
        spec = self.spec
        if spec.is_continuous:
            fractions = rng.uniform(-0.5, 1.5, (count, len(spec.action_low))).clip(0, 1)
            return spec.action_low + fractions * (spec.action_high - spec.action_low)
        actions = rng.choice(self.model.action_table, count).astype(np.int64)
        return actions if spec.action_values is None else actions[:, 0]

    def sample_starts(self, rng, count):
        return rng.uniform(*self.start_bounds, (count, len(self.spec.field_names)))

    def sample_strengths(self, rng, count):
        losses = rng.uniform(-0.5, 2, (count, len(self.spec.fault_names))).clip(0, 1)
        return 1 - losses * (1 - self.spec.worst_strengths)

    def advance_states(self, rng, states, actions, strengths):
        disturbances = rng.uniform(-1, 1, states.shape) * self.disturbance_bounds
        return self._true_model.predict_states(states, actions, strengths) + disturbances

    def sample_transitions(self, episode_count=96, step_count=60):
        """Return episodes of held random actions, each up to its first unsafe state."""
        rng = np.random.default_rng(0)
        states = self.sample_starts(rng, episode_count)
        strengths = self.sample_strengths(rng, episode_count)
        actions = self.sample_actions(rng, episode_count)
        is_active = np.ones(episode_count, bool)
        rows = []
        for step in range(step_count):
            actions = select_where(rng.random(episode_count) < 0.25, self.sample_actions(rng, episode_count), actions)
            next_states = self.advance_states(rng, states, actions, strengths)
            rows.append((is_active, states, actions, strengths, next_states, np.full(episode_count, step)))
            is_active = is_active & (self.model.compute_margins(next_states) >= 0)
            states = next_states
        is_kept, *columns = (np.stack(column, axis=1) for column in zip(*rows, strict=True))
        return TransitionSamples(*(column[is_kept] for column in columns))

    def run_episodes(self, shield, policy, episode_count, step_count, seed=0):
        """Run `policy`, which is "random", "constant" or a Policy. Faults change at random times.

        Returns:
            Whether each episode left the safe set, and each step's proposals and ShieldOutput.
        """
        spec = self.spec
        rng = np.random.default_rng(seed)
        env_indices = np.arange(episode_count)
        components = [shield] if isinstance(policy, str) else [shield, policy]
        for component in components:
            component.reset([EpisodeContext(seed * episode_count + index) for index in range(episode_count)])
        states = self.sample_starts(rng, episode_count)
        strengths = np.ones((episode_count, len(spec.fault_names)))
        proposals = self.sample_actions(rng, episode_count)
        pending_actions = [np.broadcast_to(spec.noop_action, proposals.shape)] * spec.delay_steps
        has_violated = np.zeros(episode_count, bool)
        steps = []
        for _ in range(step_count):
            batch = ObservationBatch(env_indices, states + spec.noise_std * rng.normal(size=states.shape).clip(-3, 3))
            if policy != "constant":
                is_random = policy == "random"
                proposals = (
                    self.sample_actions(rng, episode_count) if is_random else policy.select_actions(batch).action
                )
            output = shield.filter_actions(batch, PolicyOutput(proposals), None)
            steps.append((proposals, output))
            is_changed = rng.random((episode_count, 1)) < 2 / step_count
            strengths = np.where(is_changed, self.sample_strengths(rng, episode_count), strengths)
            pending_actions.append(output.action)
            states = np.nan_to_num(self.advance_states(rng, states, pending_actions.pop(0), strengths))
            has_violated |= self.model.compute_margins(states) < 0
            for component in components:
                component.observe_transition(Transition(env_indices, output.action, states, has_violated))
        return has_violated, steps
