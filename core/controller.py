"""Feature extraction, a policy and a shield as one object, which needs no simulator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from lunar_pilot.core.actions import are_equal, is_valid
from lunar_pilot.core.adapter import EnvironmentAdapter
from lunar_pilot.core.episode import EpisodeContext, InstructionValues
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.instructions import InstructionTracker, Reading
from lunar_pilot.core.interfaces import EpisodeComponent, FeatureExtractor, Policy, Shield
from lunar_pilot.core.records import HINT, ControllerOutput, Floats, ObservationBatch, Transition

_SINGLE_INDEX = np.zeros(1, dtype=np.int64)
_NOT_DONE = np.zeros(1, dtype=bool)


@dataclass(frozen=True)
class StepInfo:
    """What happened in one call of `Controller.select_action`. Actions are in the environment's action space."""

    action: Any  # the action that was returned
    proposed_action: Any  # the policy's; None if it gave none
    vetoed: bool  # whether the shield replaced the proposed action
    reason: str | None  # why the shield did not accept it
    source: str  # who chose `action`: "pilot", "teacher", "backup" or "unprotected"
    prompt: str | None  # what a text student read
    probabilities: Floats | None  # of each discrete action, or of each part's or actuator's options end to end
    features: dict[str, Any]
    clipped_features: tuple[str, ...]  # those outside the range that the student was trained to read


@dataclass(eq=False)
class Controller:
    """Maps observations to actions. `lunar_pilot.runtime.load_controller` builds one.

    Your own loop calls `reset` and `select_action`. The rollout loop calls `reset_episodes`, `select_actions` and
    `observe_transition`, which do the same for a batch of episodes. One object may fill several roles, and is then
    called once per step. A controller holds episode state, so use one per thread.
    """

    policy: Policy
    shield: Shield
    feature_extractor: FeatureExtractor | None
    teacher: Policy | None = None
    hint_policy: Policy | None = None  # its action reaches the policy as the feature `hint`
    adapter: EnvironmentAdapter | None = None  # needed by `reset` and `select_action` only
    instruction_tracker: InstructionTracker | None = None  # None if the task has no wordings
    _is_reset: bool = field(default=False, init=False, repr=False)
    _last_output: ControllerOutput | None = field(default=None, init=False, repr=False)
    _setpoints: dict[int, float] = field(default_factory=dict, init=False, repr=False)  # by observation index
    _readings: dict[str, Reading] = field(default_factory=dict, init=False, repr=False)  # by the value that each set
    _instruction: str | None = field(default=None, init=False, repr=False)
    _missing_names: set[str] = field(default_factory=set, init=False, repr=False)  # of the episode's goal

    @cached_property
    def unique_components(self) -> list[EpisodeComponent]:
        roles = self.policy, self.shield, self.feature_extractor, self.teacher, self.hint_policy
        return list({id(component): component for component in roles if component is not None}.values())

    def reset_episodes(self, contexts: Sequence[EpisodeContext]) -> None:
        """Discard all episode state, and start one episode for each of `contexts`."""
        self._is_reset = False
        self._last_output = None
        for component in self.unique_components:
            component.reset(contexts)
        if self.instruction_tracker:
            self.instruction_tracker.reset(contexts)

    def _update_contexts(self, tracker: InstructionTracker) -> None:
        for component in self.unique_components:
            component.update_contexts(tracker.true_contexts if component is self.teacher else tracker.read_contexts)

    def select_actions(self, batch: ObservationBatch) -> ControllerOutput:
        """Run the teacher, the feature extractor, the policy and the shield on the active episodes in `batch`."""
        teacher_batch = batch
        if (tracker := self.instruction_tracker) and tracker.is_active:
            if tracker.advance_step():
                self._update_contexts(tracker)
            batch = replace(batch, observation=tracker.override_observations(batch.env_indices, batch.observation))
        start_time = perf_counter()
        teacher_output = self.teacher.select_actions(teacher_batch) if self.teacher else None
        teacher_end_time = perf_counter()

        if self.feature_extractor:
            features = self.feature_extractor.extract_features(batch)
            batch = ObservationBatch(batch.env_indices, batch.observation, features, batch.render_frames)
        if self.hint_policy:
            shared_hint = teacher_output if self.hint_policy is self.teacher else None
            hint = shared_hint or self.hint_policy.select_actions(batch)
            batch = replace(batch, features={**batch.features, HINT: hint.action})
        shared_output = teacher_output if self.policy is self.teacher else None
        policy_output = shared_output or self.policy.select_actions(batch)
        policy_end_time = perf_counter()

        shield_output = self.shield.filter_actions(batch, policy_output, teacher_output)
        seconds = {
            "teacher": teacher_end_time - start_time,
            "pilot": policy_end_time - (start_time if shared_output else teacher_end_time),
            "shield": perf_counter() - policy_end_time,
        }
        return ControllerOutput(batch, teacher_output, policy_output, shield_output, seconds)

    def observe_transition(self, transition: Transition) -> None:
        """Tell every component which actions were executed, and what followed."""
        read_transition = transition
        if (tracker := self.instruction_tracker) and tracker.is_active:
            observations = tracker.override_observations(transition.env_indices, transition.observation)
            read_transition = replace(transition, observation=observations)
        for component in self.unique_components:
            component.observe_transition(transition if component is self.teacher else read_transition)

    def _get_adapter(self) -> EnvironmentAdapter:
        if self.adapter is None:
            raise InputError("this controller has no environment adapter: build it with load_controller")
        return self.adapter

    def _get_tracker(self) -> InstructionTracker:
        if self.instruction_tracker is None:
            raise InputError("this task takes no instructions: give the Plant `wordings`")
        return self.instruction_tracker

    def _create_context(
        self, seed: int, options: dict[str, Any], is_instructed: bool
    ) -> tuple[EpisodeContext, set[str]]:
        """Return an episode's context, and the names of the values that its goal still lacks."""
        adapter = self._get_adapter()
        if not (is_instructed and self.instruction_tracker):
            return adapter.create_context(seed, **options), set()
        binding = self.instruction_tracker.binding
        placeholders = {name: binding.neutral_values[name] for name in binding.option_names if name not in options}
        context = adapter.create_context(seed, **options, **placeholders)
        return context, placeholders.keys() & binding.list_required_names(context)

    def reset(self, *, seed: int = 0, instruction: str | None = None, **options: Any) -> None:
        """Start an episode. Call this whenever the environment is reset.

        Args:
            seed: Seeds a policy that draws random numbers.
            instruction: As for `set_instruction`. Default: earlier instructions stay in force.
            **options: What the task needs to know. On `arcade`: `map`, `pad` and `scenario`. A `pad` takes precedence
                over the one that an instruction names.
        """
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"reset: seed must be a non-negative integer, not {seed!r}")
        options = {name: value for name, value in options.items() if value is not None}
        tracker = self.instruction_tracker
        is_instructed = instruction is not None or bool(self._readings or (tracker and tracker.reads_schedule))
        context, missing_names = self._create_context(int(seed), options, is_instructed)
        if instruction is not None:
            self._accept_instruction(instruction, context)
        values: InstructionValues = {}
        for name, reading in self._readings.items():
            if name not in options:
                values[name] = self._get_tracker().binding.resolve_reading(reading, context)[name]
        if tracker and self._instruction:
            context = tracker.binding.apply_values(context, self._instruction, values)
        self.reset_episodes([replace(context, instruction_schedule=())])  # only a simulator draws instructions
        self._missing_names = missing_names - values.keys()
        self._is_reset = True

    @property
    def instruction(self) -> str | None:
        """The last instruction that was accepted."""
        return self._instruction

    def _accept_instruction(self, text: str, context: EpisodeContext) -> InstructionValues:
        tracker = self._get_tracker()
        reading = tracker.read_instruction(text)
        values = tracker.binding.resolve_reading(reading, context)
        self._instruction = text
        for name, value in values.items():
            if name in tracker.binding.observation_indices:
                self.set_setpoint(name, float(value))
            else:
                self._readings[name] = reading
        return values

    def set_instruction(self, text: str) -> InstructionValues:
        """Follow the sentence `text` from the next step on, also after `reset`. It is encoded once, in this call.

        What the sentence does not mention keeps its value.

        Args:
            text: An instruction in English, such as "climb to 2.3 m".
        Returns:
            The values that were read, by name. Setpoints are in their declared units.
        Raises:
            InstructionRefusedError: If `text` has no single trained meaning. The last instruction stays in force.
        """
        tracker = self._get_tracker()
        if not tracker.read_contexts:
            return self._accept_instruction(text, self._create_context(0, {}, is_instructed=True)[0])
        values = self._accept_instruction(text, tracker.read_contexts[0])
        self._missing_names -= values.keys()
        if tracker.apply_values(0, text, values, values):
            self._update_contexts(tracker)
        return values

    def set_setpoint(self, name: str, value: float | None) -> None:
        """Use `value` for the setpoint `name`, whatever the observations hold. It persists across `reset`.

        Args:
            name: One of the plant's `setpoints`.
            value: A number in that setpoint's declared range, or None to read it from the observations again.
        """
        index = self._get_adapter().validate_setpoint(name, value)
        if value is None:
            self._setpoints.pop(index, None)
        else:
            self._setpoints[index] = float(value)

    def select_action(self, observation: Any, *, executed_action: Any = None, reward: float | None = None) -> Any:
        """Choose the next action of the current episode. An invalid argument raises InputError and changes nothing.

        Args:
            observation: As the environment returned it.
            executed_action: The action that led to `observation`, if it was not this method's last result.
            reward: The reward that came with `observation`. Only a policy that reads rewards (`gtrxl`) needs it.
        Returns:
            An action in the environment's action space. `last_step` describes how it was chosen.
        """
        adapter = self._get_adapter()
        if not self._is_reset:
            raise InputError("call reset() before the first select_action() of each episode")
        if self._missing_names:
            name = min(self._missing_names)
            raise InputError(f"this episode has no {name}: name one with set_instruction(), or give reset() `{name}`")
        values = adapter.flatten_observation(observation)
        if not all(map(math.isfinite, values.tolist())):
            index = int(np.isfinite(values).argmin())
            raise InputError(f"observation is not finite: element {index} is {values[index]}")
        for index, setpoint in self._setpoints.items():
            values[index] = setpoint
        observations = values[None]

        if self._last_output is not None:
            actions = self._last_output.shield_output.action
            if executed_action is not None:
                actions = np.array([adapter.from_env_action(executed_action)])
            if reward is None and getattr(self.policy, "reads_rewards", False):
                raise InputError("this policy reads rewards: pass reward= to select_action after the first step")
            if reward is not None and not np.isfinite(reward):
                raise InputError(f"reward is not finite: {reward}")
            rewards = None if reward is None else np.array([reward], dtype=np.float64)
            self.observe_transition(Transition(_SINGLE_INDEX, actions, observations, _NOT_DONE, rewards))
            self._last_output = None
        self._last_output = self.select_actions(ObservationBatch(_SINGLE_INDEX, observations))
        return adapter.to_env_action(self._last_output.shield_output.action[0])

    @property
    def last_step(self) -> StepInfo | None:
        """The details of the last `select_action`, or None if the episode has had none."""
        if (output := self._last_output) is None:
            return None
        adapter = self._get_adapter()
        proposal = output.policy_output
        executed = output.shield_output
        features = {name: values.tolist()[0] for name, values in output.batch.features.items()}
        template = getattr(self.policy, "template", None)  # only a student has one
        return StepInfo(
            action=adapter.to_env_action(executed.action[0]),
            proposed_action=adapter.to_env_action(proposal.action[0]) if is_valid(proposal.action)[0] else None,
            vetoed=not are_equal(proposal.action, executed.action)[0],
            reason=executed.reason[0],
            source=executed.source[0],
            prompt=proposal.prompts[0] if proposal.prompts else None,
            probabilities=None if proposal.probabilities is None else proposal.probabilities[0],
            features=features,
            clipped_features=template.list_clipped_features(features) if template else (),
        )
