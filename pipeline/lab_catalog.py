"""The tasks, maps and policies that the lab offers. All are resolved at start-up, and a request only names them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import cast

from lunar_pilot.core.episode import EpisodeConfig, Fault
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import translate_validation_errors
from lunar_pilot.lab import frames
from lunar_pilot.lab.explanations import POLICY_DESCRIPTIONS, SHIELD_DESCRIPTIONS
from lunar_pilot.lab.live import (
    KEYBOARD_POLICY_NAME,
    CatalogEntry,
    KeyboardPolicy,
    LiveEpisode,
    LiveEpisodeSetup,
    LiveSimulator,
    SceneSelection,
    StartEpisodeRequest,
    get_option,
    validate_start,
)
from lunar_pilot.pipeline.options import LabOptions
from lunar_pilot.pipeline.outputs import redact_path
from lunar_pilot.runtime import registry
from lunar_pilot.runtime.loading import build_controller
from lunar_pilot.runtime.policies import LoadedPolicy, load_resolved_policy, resolve_task_and_checkpoint
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.tasks.registry import BUILT_IN_TASKS, find_task
from lunar_pilot.tasks.rendering import LanderState, Scene
from lunar_pilot.tasks.task import EpisodeDistribution, Task
from lunar_pilot.tasks.teacher_options import TeacherOptions

COST_MARGIN = 1.0
SEEDED_MAP_NAMES = (None, "random")


def _add_with_unique_name[T](options: dict[str, T], name: str, value: T) -> None:
    options[f"{name} ({len(options)})" if name in options else name] = value


class TaskCatalog:
    """One task's maps and policies. It is the server's LiveEpisodeFactory."""

    def __init__(self, task: Task, checkpoints: Mapping[str, registry.AnyCheckpoint], options: LabOptions) -> None:
        """`checkpoints` are the user's own for `task`, by the name that was given on the command line."""
        assert task.render
        self._task = task
        self._render = task.render
        self._options = options
        self.maps = self._load_maps()
        self._default_map = next(iter(self.maps))

        bundled_names = sorted(registry.list_bundled_checkpoints(task.name), key=lambda name: name != "nano")
        bundled = {name: registry.find_checkpoint(task, name) for name in bundled_names}
        built_in = {name: self._make_checkpoint_factory(name, checkpoint) for name, checkpoint in bundled.items()}
        built_in |= {name: partial(load_resolved_policy, name, task, None) for name in (*task.teachers.names, "random")}
        built_in[KEYBOARD_POLICY_NAME] = lambda: LoadedPolicy(
            task, KEYBOARD_POLICY_NAME, KeyboardPolicy(task.actions.noop_action)
        )
        self._policy_factories: dict[str, Callable[[], LoadedPolicy]] = {}
        self.user_checkpoints: dict[str, registry.AnyCheckpoint] = {}  # by the name in the menu
        for name, checkpoint in checkpoints.items():
            label = redact_path(name)
            factory = self._make_checkpoint_factory(name, checkpoint)
            label = f"./{label}" if label in built_in else label
            _add_with_unique_name(self._policy_factories, label, factory)
            _add_with_unique_name(self.user_checkpoints, label, checkpoint)
        self._policy_factories |= built_in
        self._checkpoints = self.user_checkpoints | bundled

    def _load_maps(self) -> dict[str | None, EpisodeDistribution]:
        maps = {name: self._task.scenarios.find_distribution(None, name) for name in self._render.map_names}
        if self._options.map and self._render.load_map:
            for path in self._options.map.split(","):
                _add_with_unique_name(
                    cast(dict[str, EpisodeDistribution], maps), Path(path).stem, self._render.load_map(path)
                )
        return maps

    def _make_checkpoint_factory(self, name: str, checkpoint: registry.AnyCheckpoint) -> Callable[[], LoadedPolicy]:
        """Return a function that gives each episode a policy. The weights are loaded by its first call only."""
        options = self._options
        load_once = cache(
            partial(load_resolved_policy, name, self._task, checkpoint, backend=options.backend, device=options.device)
        )

        def create_policy() -> LoadedPolicy:
            loaded = load_once()
            # Episodes run concurrently. A student has no episode state and can be shared, but an RL policy has.
            return loaded if loaded.student_checkpoint else replace(loaded, policy=copy.deepcopy(loaded.policy))

        return create_policy

    def _sample_config(self, selection: SceneSelection) -> EpisodeConfig:
        distribution = get_option("map", selection.map, self.maps)
        target = get_option("pad", selection.pad, dict(enumerate(distribution.pads)))
        return distribution.sample_config(selection.seed, target, "")

    def build_scene(self, selection: SceneSelection) -> Scene:
        return self._render.build_scene(self._sample_config(selection))

    def create_setup(self, request: StartEpisodeRequest) -> LiveEpisodeSetup:
        task = self._task
        loaded = get_option("pilot", request.pilot, self._policy_factories)()
        get_option("shield", request.shield, SHIELD_DESCRIPTIONS)
        config = self._sample_config(request)
        validate_start(self._render.build_scene(config), request.x, request.y, self._render.size)
        if (
            loaded.template
            and task.instructions
            and task.instructions.sentence_feature in loaded.template.feature_names
        ):
            scenario = task.scenarios.template_scenarios["instructed"]
            if request.map != self._default_map:
                raise InputError(f"{request.pilot} follows instructions, which name the pads of {self._default_map}")
            config = task.scenarios.find_distribution(scenario, None).sample_config(
                request.seed, config.target_index, ""
            )
        with translate_validation_errors("the start"):
            start = self._render.build_start(LanderState(request.x, request.y, request.vx, request.vy, request.tilt))
        faults: tuple[Fault, ...] = ()
        if request.fault_at is not None and request.strength < 1:
            faults = (Fault(strength=request.strength, at=request.fault_at),)

        setup = build_controller(
            loaded,
            request.shield,
            margin=COST_MARGIN if request.shield == "cost" else None,
            teacher_options=TeacherOptions(teacher=task.teachers.names[0]),
            record_labels=True,
        )
        return LiveEpisodeSetup(
            task=task.description,
            simulator=cast(LiveSimulator, task.environment.create_simulator()),
            config=config.model_copy(update={"start": start, "faults": faults}),
            controller=setup.controller,
            extra_inputs=setup.extra_inputs,
        )

    def _build_default_request(self, policy_name: str, shield: str) -> StartEpisodeRequest:
        """No fault is scheduled. `strength` is the task's worst, ready for a cut."""
        assert self._task.scenarios.random_faults
        return StartEpisodeRequest(
            task=self._task.name,
            map=self._default_map,
            pad=len(self.maps[self._default_map].pads) // 2,
            pilot=policy_name,
            shield=shield,
            strength=self._task.scenarios.random_faults.strength[0],
            **self._render.default_start._asdict(),
        )

    def _list_instructed_policies(self) -> list[str]:
        if (spec := self._task.instructions) is None:
            return []
        students = [
            name
            for name, checkpoint in self._checkpoints.items()
            if isinstance(checkpoint, Checkpoint) and not spec.list_missing_features(checkpoint.metadata.template)
        ]
        return [*students, *self._task.teachers.names]

    def describe_options(self) -> CatalogEntry:
        return {
            "task": frames.encode_task(self._task.description),
            "policies": [
                {"name": name, "description": POLICY_DESCRIPTIONS.get(name, f"{name} is a trained checkpoint.")}
                for name in self._policy_factories
            ],
            "instructed_policies": self._list_instructed_policies(),
            "shields": [{"name": name, "description": text} for name, text in SHIELD_DESCRIPTIONS.items()],
            "maps": list(self.maps),
            "seeded_maps": [name for name in self.maps if name in SEEDED_MAP_NAMES],
            "defaults": self._build_default_request("", "off").model_dump(),
        }

    def warm_up(self) -> None:
        """Load and compile every policy, so that no episode later stalls while another's does."""
        for policy_name in self._policy_factories:
            request = self._build_default_request(policy_name, "recover")
            LiveEpisode(self.create_setup(request), request).run_steps()


def build_catalogs(options: LabOptions) -> dict[str, TaskCatalog]:
    """Return each built-in task's catalog by task name, with the checkpoints and maps that `options` names."""
    checkpoints: dict[str, dict[str, registry.AnyCheckpoint]] = {task_name: {} for task_name in BUILT_IN_TASKS}
    for name in options.pilots.split(",") if options.pilots else ():
        task, checkpoint = resolve_task_and_checkpoint(name, None)
        if checkpoint:
            checkpoints[task.name][name] = checkpoint
    return {
        task_name: TaskCatalog(find_task(task_name), checkpoints[task_name], options) for task_name in BUILT_IN_TASKS
    }
