"""What only running a plant can tell. Each figure is measured on development seeds when it is first needed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from copy import replace
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from lunar_pilot.core.actions import ActionCodec
from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import EpisodeContext, EpisodeRngs, Fault
from lunar_pilot.core.errors import InputError, wrap_user_errors
from lunar_pilot.core.interfaces import Policy, Shield
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.records import Actions, FeatureMap, Floats, Ints
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.prompts.history import HistoryFeature
from lunar_pilot.prompts.history_buffer import HistoryReplay
from lunar_pilot.prompts.history_inference import add_history_slots
from lunar_pilot.prompts.infer import infer_template
from lunar_pilot.prompts.template import Template
from lunar_pilot.shield.plant.design import ShieldDesigner
from lunar_pilot.shield.rules import HoldLastAction, NoShield
from lunar_pilot.tasks.plant.features import PlantFeatureExtractor
from lunar_pilot.tasks.plant.fingerprint import ignore_changes
from lunar_pilot.tasks.plant.history import define_plant_history
from lunar_pilot.tasks.plant.policies import HeldRandomPolicy, create_teacher, list_teacher_names
from lunar_pilot.tasks.plant.scenarios import build_declared_distribution
from lunar_pilot.tasks.plant.validation import DEFAULT_EPISODE_STEPS, MAX_EPISODE_STEPS, ValidatedPlant
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.plant.spec import TransitionSamples
from lunar_pilot.teachers.simple import ConstantPolicy, EpsilonExploration
from lunar_pilot.worlds.faults import FaultRange
from lunar_pilot.worlds.plant import PlantEnvConfig, PlantEpisode, PlantSimulator
from lunar_pilot.worlds.plant_distribution import PlantEpisodeConfig
from lunar_pilot.worlds.plant_probe import PROBE_STEP_COUNT, EnvTraits, probe_env

SURVEY_EPISODE_COUNT = 24
DURATION_EPISODE_COUNT = 8
EXCURSION_EPISODE_RANGE = (12, 96)  # random episodes run until they have EXCURSION_STEP_COUNT steps in all
EXCURSION_STEP_COUNT = 2000
MAX_EXCURSION_STEPS = 200  # of one episode
LENGTH_PROBE_EPISODE_COUNT = 4
MAX_LENGTH_PROBE_STEPS = 10_000
STEP_LIMIT_FACTOR = 4  # an undeclared step limit is this multiple of the longest probe episode
EXPLORATION_FRACTION = 0.15
FAULT_CHANCE = 0.8
RETURN_SHORTFALL = 0.1  # fraction of the teacher's range of returns by which a success may fall below its worst
MAX_BATCH_SIZE = 64
MAX_BATCH_STEPS = 256_000  # bounds the memory of one batch's records


class StepBatch(NamedTuple):
    """One step of the episodes that ran together. Each array has one row per episode."""

    seeds: Ints
    step_index: int
    features: FeatureMap
    actions: Actions  # as executed


@dataclass
class Rollouts:
    """Survey episodes. A transition is a row of `TransitionSamples`."""

    episodes: list[PlantEpisode] = field(default_factory=list)
    step_batches: list[StepBatch] = field(default_factory=list)
    transitions: list[tuple[Floats, Any, list[float], Floats, int]] = field(default_factory=list)

    def concatenate_features(self, history: Mapping[str, HistoryFeature], codec: ActionCodec) -> FeatureMap:
        """Return the features of every step, including those in `history`. It is empty if no step was run."""
        batches = self.step_batches
        if not batches:
            return {}
        seeds = np.concatenate([batch.seeds for batch in batches])
        order = np.argsort(seeds, kind="stable")
        features = {
            name: np.concatenate([batch.features[name] for batch in batches])[order] for name in batches[0].features
        }
        if not history:
            return features
        actions = np.concatenate([batch.actions for batch in batches])
        step_indices = np.repeat([batch.step_index for batch in batches], [len(batch.seeds) for batch in batches])
        replay = HistoryReplay(history, codec)
        return {**features, **replay.compute_features(features, actions[order], seeds[order], step_indices[order])[0]}


class _RecordingSimulator(PlantSimulator):
    """Records the true transitions. With `stops_when_unsafe`, an episode ends when it leaves the safe set."""

    def __init__(self, env_config: PlantEnvConfig, setpoint_indices: list[int], stops_when_unsafe: bool) -> None:
        super().__init__(env_config)
        self._setpoint_indices = setpoint_indices
        self._stops_when_unsafe = stops_when_unsafe
        self.transitions: dict[int, list[Any]] = defaultdict(list)  # by episode

    def step(self, env_indices: Ints, actions: Any) -> Any:
        episodes = [self.episodes[env_index] for env_index in env_indices]
        states = [episode.state for episode in episodes]
        transition = super().step(env_indices, actions)
        for row_index, (episode, state) in enumerate(zip(episodes, states, strict=True)):
            next_state = episode.state.copy()
            next_state[self._setpoint_indices] = state[self._setpoint_indices]
            row = state, episode.applied_action, episode.applied_strengths or [1.0], next_state, episode.step_count - 1
            self.transitions[int(env_indices[row_index])].append(row)
            if self._stops_when_unsafe and episode.violated and not episode.done:
                transition.done[row_index] = True
                episode.close()
        return transition


def _reaches_return(threshold: float, observation: Any, episode_return: float) -> bool:
    return episode_return >= threshold


class PlantSurvey:
    def __init__(self, plant: ValidatedPlant) -> None:
        self._plant = plant
        self._teacher_names = list_teacher_names(plant)

    @cached_property
    def traits(self) -> EnvTraits:
        plant = self._plant
        policy_rngs = EpisodeRngs("random", [EpisodeContext(0)])
        actions = plant.codec.sample_actions(policy_rngs, np.zeros(PROBE_STEP_COUNT, np.int64))
        with ignore_changes(plant.definition), wrap_user_errors("the environment"):
            flatten = plant.layout.flatten_observation
            traits = probe_env(plant.env_config.create_env, flatten, actions, plant.action_map.to_env_action)
        if traits.seeding_problem:
            log_info(f"Runs of {plant.definition} are not repeatable, because {traits.seeding_problem}.")
        return traits

    @cached_property
    def is_sequential(self) -> bool:
        """Whether episodes share state, through the environment or the teacher, and so cannot run in a batch."""
        teacher = self._plant.teacher
        with ignore_changes(self._plant.definition):
            return self.traits.is_sequential or (teacher is not None and teacher.is_sequential)

    def create_default_policy(self) -> Policy:
        """Create the default teacher, or the no-op policy if the plant has no teacher."""
        if self._teacher_names:
            return create_teacher(self._plant, self._teacher_names[0], TeacherOptions(), True)
        return ConstantPolicy(self._plant.codec.noop_action)

    def run_policy(
        self,
        policy: Policy,
        configs: Sequence[PlantEpisodeConfig],
        max_steps: int,
        shield: Shield | None = None,
        *,
        stops_when_unsafe: bool = False,
    ) -> Rollouts:
        """Run `policy` for at most `max_steps` steps in each episode of `configs`."""
        plant = self._plant
        env_config = replace(plant.env_config, traits=self.traits, max_steps=max_steps)
        shield = HoldLastAction(shield or NoShield(allow_invalid=True), plant.codec)
        controller = Controller(policy, shield, PlantFeatureExtractor(plant.feature_names, plant.model))
        setpoint_indices = [index for index, _, _ in plant.setpoints.values()]
        rollouts = Rollouts()
        with ignore_changes(plant.definition), plant.teacher.discard_changes() if plant.teacher else nullcontext():
            for batch_configs in batched(configs, 1 if self.is_sequential else MAX_BATCH_SIZE, strict=False):
                simulator = _RecordingSimulator(env_config, setpoint_indices, stops_when_unsafe)
                seeds = np.array([config.seed for config in batch_configs])
                rollouts.step_batches += [
                    StepBatch(seeds[step.batch.env_indices], step.step, step.batch.features, step.transition.action)
                    for step in run_episodes(simulator, batch_configs, controller)
                ]
                rollouts.episodes += simulator.episodes
                rollouts.transitions += [row for rows in simulator.transitions.values() for row in rows]
        return rollouts

    def sample_configs(self, episode_count: int, *, is_nominal: bool) -> list[PlantEpisodeConfig]:
        """Sample the first development seeds. Nominal episodes have no faults, and constant setpoints."""
        changes_setpoints = not is_nominal and self._plant.definition.set_setpoint is not None
        distribution = build_declared_distribution(self._plant, self.episode_seconds if changes_setpoints else None)
        if not is_nominal and self.random_faults:
            distribution = distribution.model_copy(update={"faults": (self.random_faults,)})
        return [distribution.sample_config(seed, None, "") for seed in range(episode_count)]

    @cached_property
    def _probed_step_count(self) -> int:
        """The length of the longest probe episode that the environment ended itself, or 0 if it ended none."""
        noop_policy = ConstantPolicy(self._plant.codec.noop_action)
        episodes: list[PlantEpisode] = []
        with suppress(InputError), np.errstate(all="ignore"):  # an unstable plant can overflow without control
            for config in self.sample_configs(LENGTH_PROBE_EPISODE_COUNT, is_nominal=True):
                (episode,) = self.run_policy(noop_policy, [config], MAX_LENGTH_PROBE_STEPS).episodes
                if episode.step_count == MAX_LENGTH_PROBE_STEPS:
                    break
                # Two truncations at the same step show the environment's own time limit.
                if episode.truncated and episode.step_count in (
                    other.step_count for other in episodes if other.truncated
                ):
                    return episode.step_count
                episodes.append(episode)
        return max([self._probe_teacher_step_count(), *(episode.step_count for episode in episodes)])

    def _probe_teacher_step_count(self) -> int:
        if not self._teacher_names:
            return 0
        configs = self.sample_configs(1, is_nominal=True)
        (episode,) = self.run_policy(self.create_default_policy(), configs, MAX_LENGTH_PROBE_STEPS).episodes
        return episode.step_count if episode.step_count < MAX_LENGTH_PROBE_STEPS else 0

    @property
    def max_steps(self) -> int:
        """The step at which the simulator ends an episode that the environment has not ended."""
        if declared := self._plant.parameters.max_episode_steps:
            return declared
        return min(max(DEFAULT_EPISODE_STEPS, STEP_LIMIT_FACTOR * self._probed_step_count), MAX_EPISODE_STEPS)

    @property
    def max_batch_size(self) -> int:
        return 1 if self.is_sequential else max(1, min(MAX_BATCH_SIZE, MAX_BATCH_STEPS // self.max_steps))

    @cached_property
    def nominal_step_counts(self) -> list[int]:
        """The lengths of the teacher's episodes without faults."""
        configs = self.sample_configs(DURATION_EPISODE_COUNT, is_nominal=True)
        episodes = self.run_policy(self.create_default_policy(), configs, self.max_steps).episodes
        return [episode.step_count for episode in episodes]

    @property
    def episode_steps(self) -> int:
        """A number of steps that most of the teacher's episodes last."""
        return int(np.quantile(self.nominal_step_counts, 0.25, method="lower"))

    @property
    def episode_seconds(self) -> float:
        return self.episode_steps * self._plant.parameters.period

    @property
    def time_limit(self) -> float:
        """The time after which no episode is expected to be running."""
        longest = max(self.nominal_step_counts)
        step_limit = longest if longest == min(self.nominal_step_counts) else min(2 * longest, self.max_steps)
        return step_limit * self._plant.parameters.period

    @property
    def random_faults(self) -> FaultRange | None:
        if not self._plant.faults:
            return None
        worst = min(self._plant.parameters.worst.values())
        return FaultRange(strength=(worst, 1.0), at=(0.0, self.episode_seconds / 2), chance=FAULT_CHANCE)

    def _find_return_threshold(self) -> float:
        plant = self._plant
        if plant.reward_threshold is not None:
            return plant.reward_threshold
        if not self._teacher_names:
            if plant.definition.safe:
                return -np.inf
            raise InputError(f"{plant.definition} has no teacher to compare returns with: give it a `success` function")
        configs = self.sample_configs(SURVEY_EPISODE_COUNT, is_nominal=False)
        episodes = self.run_policy(self.create_default_policy(), configs, self.max_steps).episodes
        returns = [episode.episode_return for episode in episodes]
        threshold = min(returns) - RETURN_SHORTFALL * (max(returns) - min(returns) or abs(min(returns)))
        log_info(
            f"{plant.definition} has no `success`, so that means a return of {threshold:.4g}:"
            " a little below the teacher's worst."
        )
        return threshold

    @cached_property
    def env_config(self) -> PlantEnvConfig:
        """The environment's configuration, complete with its traits, step limit and success rule."""
        success = self._plant.definition.success or partial(_reaches_return, self._find_return_threshold())
        return replace(self._plant.env_config, traits=self.traits, max_steps=self.max_steps, success=success)

    @cached_property
    def _exploration_rollouts(self) -> Rollouts:
        """The teacher's episodes with random faults and some random actions, as `generate` runs them."""
        if not self._teacher_names:
            return Rollouts()
        configs = self.sample_configs(SURVEY_EPISODE_COUNT, is_nominal=False)
        exploration = EpsilonExploration(self._plant.codec, EXPLORATION_FRACTION)
        return self.run_policy(self.create_default_policy(), configs, self.max_steps, exploration)

    @cached_property
    def _excursion_rollouts(self) -> Rollouts:
        """Episodes of held random actions, up to the boundary of the safe set. A third have the worst faults."""
        plant = self._plant
        worst_faults = tuple(Fault(part=part, strength=plant.parameters.worst[part], at=0) for part in plant.faults)
        min_episode_count, max_episode_count = EXCURSION_EPISODE_RANGE
        max_steps = min(MAX_EXCURSION_STEPS, self.max_steps)
        rollouts = Rollouts()
        for config in self.sample_configs(max_episode_count, is_nominal=True):
            if config.seed >= min_episode_count and len(rollouts.transitions) >= EXCURSION_STEP_COUNT:
                break
            configs = [config.model_copy(update={"faults": () if config.seed % 3 else worst_faults})]
            # Random actions can drive a plant to where its simulation fails, which is no error of the user's.
            with suppress(InputError), np.errstate(all="ignore"):
                episode = self.run_policy(HeldRandomPolicy(plant.codec), configs, max_steps, stops_when_unsafe=True)
                rollouts.step_batches += episode.step_batches
                rollouts.transitions += episode.transitions
        return rollouts

    @cached_property
    def template(self) -> Template:
        plant = self._plant
        samples = self.transition_samples  # raises InputError if no episode could be run
        history = define_plant_history(plant, samples if plant.faults and plant.history_steps else None)
        excursions = self._excursion_rollouts.concatenate_features(history, plant.codec)
        features = self._exploration_rollouts.concatenate_features(history, plant.codec) or excursions
        template = infer_template(plant.feature_units, features, plant.codec, plant.declared_ranges, excursions)
        return add_history_slots(template, history, features, excursions)

    @cached_property
    def transition_samples(self) -> TransitionSamples:
        rows = self._exploration_rollouts.transitions + self._excursion_rollouts.transitions
        if not rows:
            raise InputError(f"every episode of random actions failed on {self._plant.definition}: give it a `teacher`")
        return TransitionSamples(*map(np.array, zip(*rows, strict=True)))

    @cached_property
    def shield_designer(self) -> ShieldDesigner:
        assert self._plant.model
        return ShieldDesigner(self._plant.model, lambda: self.transition_samples)
