"""A live episode: the requests that a browser can send, and the rollout loop, advanced a few steps at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal, Protocol, TypedDict

import numpy as np
from pydantic import Field, TypeAdapter

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import EpisodeConfig, Fault, Instruction
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy, VectorSimulator
from lunar_pilot.core.records import ObservationBatch, PolicyOutput
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.core.validation import Record
from lunar_pilot.data.records import build_step_table
from lunar_pilot.lab import frames
from lunar_pilot.tasks.rendering import Scene, TaskDescription

KEYBOARD_POLICY_NAME = "keyboard"
MIN_MESSAGE_INTERVAL_SECONDS = 0.06
MAX_FAULT_COUNT = 50

type Strength = Annotated[float, Field(ge=0, le=1)]


class SceneSelection(Record, frozen=True):
    task: str
    map: str | None = None
    seed: int = Field(default=0, ge=0, le=2**31)
    pad: int = Field(default=0, ge=0)


class SceneRequest(SceneSelection, frozen=True):
    type: Literal["scene"] = "scene"


class StartEpisodeRequest(SceneSelection, frozen=True):
    """The start is a LanderState. If `fault_at` is set, the engine drops to `strength` at that many seconds."""

    type: Literal["launch"] = "launch"
    pilot: str
    shield: str
    x: float
    y: float
    vx: float = Field(default=0, ge=-50, le=50)
    vy: float = Field(default=0, ge=-50, le=50)
    tilt: float = Field(default=0, ge=-180, le=180)
    strength: Strength = 1
    fault_at: float | None = Field(default=None, ge=0)
    pace: float = Field(default=1, ge=0.25, le=16)  # simulated seconds per real second
    instruction: str | None = None


class KeyboardRequest(Record, frozen=True):
    type: Literal["keys"]
    action: int = Field(ge=0)


class InjectFaultRequest(Record, frozen=True):
    type: Literal["cut"]
    strength: Strength


class InstructRequest(Record, frozen=True):
    type: Literal["instruct"]
    text: str


class StopRequest(Record, frozen=True):
    type: Literal["stop"]


type Request = SceneRequest | StartEpisodeRequest | KeyboardRequest | InjectFaultRequest | InstructRequest | StopRequest
REQUEST_ADAPTER: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="type")])


class BeginMessage(frames.EpisodeHeader):
    type: Literal["begin"]
    policy_label: str
    pace: float


class StepsMessage(frames.EpisodeEnding):
    type: Literal["steps"]
    steps: frames.StepColumns


class InstructionMessage(TypedDict):
    type: Literal["instruction"]
    instruction: frames.InstructionJson
    target: int | None


class DescribedOption(TypedDict):
    name: str
    description: str


class CatalogEntry(TypedDict):
    """What the settings form offers for one task."""

    task: dict[str, Any]
    policies: list[DescribedOption]
    instructed_policies: list[str]  # those that follow instructions; the first is the default
    shields: list[DescribedOption]
    maps: list[str | None]
    seeded_maps: list[str | None]  # those whose terrain depends on the seed
    defaults: dict[str, Any]  # a StartEpisodeRequest


class KeyboardPolicy(Policy):
    """Repeats the action that the browser sent last."""

    def __init__(self, action: int) -> None:
        self.action = action

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        return PolicyOutput(np.full(len(batch.env_indices), self.action))


class LiveSimulator(VectorSimulator, Protocol):
    def update_faults(self, env_index: int, config: EpisodeConfig, /) -> None:
        """Give the running episode `env_index` the faults of `config`."""

    def update_target(self, env_index: int, config: EpisodeConfig, /) -> None:
        """Score the running episode `env_index` on the target of `config`. Only a task with instructions needs it."""


@dataclass(frozen=True)
class LiveEpisodeSetup:
    task: TaskDescription
    simulator: LiveSimulator
    config: EpisodeConfig
    controller: Controller
    extra_inputs: str | None


class LiveEpisodeFactory(Protocol):
    """One task's policies and maps. They are loaded at start-up, and a request only chooses among them by name."""

    def describe_options(self) -> CatalogEntry: ...

    def build_scene(self, selection: SceneSelection) -> Scene: ...

    def create_setup(self, request: StartEpisodeRequest) -> LiveEpisodeSetup: ...


def get_option[K, V](kind: str, name: K, options: Mapping[K, V]) -> V:
    """Return `options[name]`, or raise an InputError that lists the choices of this `kind`."""
    if name not in options:
        raise InputError(f"there is no {kind} {name!r} here: choose from {', '.join(map(str, options))}")
    return options[name]


def validate_start(scene: Scene, x: float, y: float, lander_size: float) -> None:
    """Raise InputError unless a lander with its feet at (`x`, `y`) is inside the map and above the ground."""
    ground_xs, ground_ys = scene.ground.T
    min_x = ground_xs[0] + lander_size
    max_x = ground_xs[-1] - lander_size
    max_y = scene.ceiling - lander_size
    if not (min_x <= x <= max_x and y <= max_y):
        raise InputError(f"the start is outside the sky: x must be {min_x:g} to {max_x:g}, and y at most {max_y:g}")
    ground_height = np.interp(ground_xs.clip(x - lander_size, x + lander_size), ground_xs, ground_ys).max()
    if y <= ground_height:
        raise InputError(f"the start is inside a hill: y must be above {ground_height:.4g} at x={x:g}")


class LiveEpisode:
    def __init__(self, setup: LiveEpisodeSetup, request: StartEpisodeRequest) -> None:
        assert setup.task.render
        self._setup = setup
        self._render = setup.task.render
        self._config = setup.config
        self._step_count = 0
        self._records = run_episodes(setup.simulator, [setup.config], setup.controller)
        self._forecaster = self._render.create_forecaster()
        self._forecaster.reset([setup.config.create_context()])
        self._steps_per_message = max(1, round(MIN_MESSAGE_INTERVAL_SECONDS * request.pace / setup.task.step_seconds))
        self.message_interval_seconds = self._steps_per_message * setup.task.step_seconds / request.pace
        self.begin_message: BeginMessage = {
            "type": "begin",
            "policy_label": request.pilot,
            "pace": request.pace,
            **frames.encode_header(setup.task, setup.config, request.shield, setup.extra_inputs),
        }

    def set_keyboard_action(self, action: int) -> None:
        """Set the keyboard policy's next action. Any other policy ignores it."""
        if action >= len(self._setup.task.action_names):
            raise InputError(f"there is no action {action}")
        if isinstance(policy := self._setup.controller.policy, KeyboardPolicy):
            policy.action = action

    def inject_fault(self, strength: float) -> None:
        """Drop the engine to `strength` from the next step on, which must be lower than its current strength."""
        if len(self._config.faults) >= MAX_FAULT_COUNT:
            raise InputError(f"a flight can have at most {MAX_FAULT_COUNT} faults")
        time = self._step_count * self._setup.task.step_seconds
        current_strength = self._config.compute_strengths("engine", np.array([time]))[0]
        if strength >= current_strength:
            raise InputError(f"the thrust is already at {current_strength:g}: set “Thrust left” below that to cut it")
        # A scheduled fault stays only if it is deeper. A milder one would raise the strength again.
        kept_faults = [fault for fault in self._config.faults if fault.at < time or fault.strength < strength]
        faults: Sequence[Fault] = (*kept_faults, Fault(strength=strength, at=time))
        self._config = self._config.model_copy(update={"faults": faults})
        self._setup.simulator.update_faults(0, self._config)

    def set_instruction(self, text: str) -> InstructionMessage:
        """Follow `text` from the next step on, or raise InputError. Call `run_steps` at least once before."""
        setup = self._setup
        values = setup.controller.set_instruction(text)
        if "pad" in values:
            self._config = self._config.model_copy(update={"pad": values["pad"]})
            setup.simulator.update_target(0, self._config)
        assert setup.controller.instruction_tracker
        self._forecaster.update_contexts(setup.controller.instruction_tracker.true_contexts)
        instruction = Instruction(text=text, values=values, at=self._step_count * setup.task.step_seconds)
        return {
            "type": "instruction",
            "instruction": frames.encode_instruction(setup.task, instruction),
            "target": self._config.target_index,
        }

    def run_steps(self) -> StepsMessage:
        """Run one message's steps. The episode's last message also has its `outcome`."""
        task = self._setup.task
        records = list(islice(self._records, self._steps_per_message))
        self._step_count += len(records)
        first_batch = records[0].batch
        trajectories = self._forecaster.predict_trajectories(first_batch)
        for record in records:
            self._forecaster.estimator.estimate_state(record.batch)
            self._forecaster.observe_transition(record.transition)
        columns = frames.encode_steps(task, self._config, build_step_table(records, 0))
        columns["path"] = frames.encode_paths(self._render, trajectories, first_batch.observation)

        transition = records[-1].transition
        ending: frames.EpisodeEnding = {"final_state": frames.encode_lander_state(task, transition.observation[0])}
        if transition.done[0]:
            ending = frames.encode_ending(task, self._setup.simulator.get_episode_results()[0])
        return {"type": "steps", "steps": columns, **ending}
