"""A user's `Plant` as a task. Building one is cheap: whatever needs episodes is measured on first use."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import cloudpickle

from lunar_pilot.core.adapter import EnvironmentAdapter
from lunar_pilot.core.episode import EpisodeContext
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Floats
from lunar_pilot.prompts.template import INFERRED_TEMPLATE_NAME
from lunar_pilot.shield.plant.shield import PlantAdversary, PlantShield
from lunar_pilot.tasks.instructions import InstructionSpec
from lunar_pilot.tasks.plant.checks import list_plant_checks
from lunar_pilot.tasks.plant.definition import Plant
from lunar_pilot.tasks.plant.demo_defaults import build_demo_defaults
from lunar_pilot.tasks.plant.features import PlantFeatureExtractor
from lunar_pilot.tasks.plant.fingerprint import (
    compute_plant_digest,
    ignore_changes,
    list_user_modules,
    start_ignoring_changes,
)
from lunar_pilot.tasks.plant.history import define_plant_history
from lunar_pilot.tasks.plant.instructions import PlantInstructions
from lunar_pilot.tasks.plant.policies import adapt_user_policy, create_teacher, list_teacher_names
from lunar_pilot.tasks.plant.reporting import build_report_config
from lunar_pilot.tasks.plant.scenarios import build_declared_distribution, find_distribution, load_distribution
from lunar_pilot.tasks.plant.survey import EXPLORATION_FRACTION, PlantSurvey
from lunar_pilot.tasks.plant.validation import ValidatedPlant
from lunar_pilot.tasks.task import (
    EnvironmentSpec,
    FeatureSpec,
    RlTaskConfig,
    SafetySpec,
    ScenarioSpec,
    Task,
    TaskDefaults,
    TeacherSpec,
)
from lunar_pilot.worlds.plant import PlantSimulator
from lunar_pilot.worlds.plant_distribution import PlantEpisodeConfig
from lunar_pilot.worlds.plant_env import PlantRlEnv, convert_observations

MAX_CACHED_TASKS = 8
RETURN_TOLERANCE = 0.01  # the fraction by which a student's mean return may fall short and still match the teacher's
COST_MARGIN_FACTORS = (0, 1, 10, 50)  # multiples of `near_tie`, for a report's sweep


class PlantAdapter(EnvironmentAdapter):
    def __init__(self, plant: ValidatedPlant) -> None:
        super().__init__(len(plant.layout.units), len(plant.codec.names), plant.setpoints)
        self._layout = plant.layout
        self._spaces = plant.spaces
        self._action_map = plant.action_map
        self._distribution = build_declared_distribution(plant, None)

    def create_context(self, seed: int, **options: Any) -> EpisodeContext:
        super().create_context(seed, **options)  # refuses unknown options
        return self._distribution.sample_config(seed, None, "").create_context()

    def check_spaces(self, observation_space: Any, action_space: Any) -> None:
        for name, space, expected in zip(
            ("observation", "action"), (observation_space, action_space), self._spaces, strict=True
        ):
            if space != expected:
                raise InputError(
                    f"the environment's {name} space is {space}, and the plant's is {expected}:"
                    f" apply wrappers that change the {name} outside ShieldWrapper"
                )

    def flatten_observation(self, observation: Any) -> Floats:
        return self._layout.flatten_observation(observation)

    def to_env_action(self, action: Any) -> Any:
        return self._action_map.to_env_action(action)

    def from_env_action(self, env_action: Any) -> Any:
        if (action := self._action_map.parse_action(env_action)) is None:
            raise InputError(f"action must be {self._action_map.describe_valid_actions()}, not {env_action!r:.200}")
        return action


class _FingerprintKeepingSimulator(PlantSimulator):
    """Keeps the state that episodes leave in the user's objects out of the plant's fingerprint."""

    def __init__(self, plant: Plant, survey: PlantSurvey) -> None:
        super().__init__(survey.env_config)
        self._plant = plant

    def reset(self, episode_configs: Sequence[PlantEpisodeConfig]) -> Floats:
        self._stop_ignoring_changes = start_ignoring_changes(self._plant)
        return super().reset(episode_configs)

    def get_episode_results(self) -> list[dict[str, Any]]:
        results = super().get_episode_results()
        self._stop_ignoring_changes()
        return results


class _SimulatorFactory:
    def __init__(self, plant: Plant, survey: PlantSurvey) -> None:
        self._plant = plant
        self._survey = survey

    def __call__(self) -> PlantSimulator:
        return _FingerprintKeepingSimulator(self._plant, self._survey)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the survey's result, and not the teacher that a survey needs."""
        if self._survey.traits.needs_one_instance:
            raise TypeError("all episodes use one instance of the environment")
        return partial, (PlantSimulator, self._survey.env_config)


def _build_safety_spec(plant: ValidatedPlant, survey: PlantSurvey) -> SafetySpec:
    cost_margins = tuple(plant.parameters.near_tie * factor for factor in COST_MARGIN_FACTORS)
    if plant.model is None or plant.definition.safe is None:
        return SafetySpec(default_shield="disagree" if list_teacher_names(plant) else "off", cost_margins=cost_margins)
    designer = survey.shield_designer
    return SafetySpec(
        create_recover_shield=partial(PlantShield, designer),
        create_adversary=partial(PlantAdversary, designer),
        describe_violated_assumption=designer.describe_violated_assumption,
        cost_margins=cost_margins,
    )


def _build_instruction_spec(instructions: PlantInstructions) -> InstructionSpec:
    return InstructionSpec(
        binding=instructions.binding,
        get_vocabulary=lambda: instructions.vocabulary,
        feature_names=tuple(sorted(instructions.setpoint_names)),
    )


def _assemble_task(plant: ValidatedPlant, survey: PlantSurvey, fingerprint: str) -> Task:
    parameters = plant.parameters
    teacher_names = list_teacher_names(plant)
    # The one default strength must be within every named fault's bound.
    default_strength = max((worst for worst in parameters.worst.values() if worst < 1), default=None)
    return Task(
        name=str(plant.definition),
        is_user_defined=True,
        instructions=_build_instruction_spec(plant.instructions) if plant.instructions else None,
        fingerprint=fingerprint,
        actions=plant.codec,
        checks=list_plant_checks(plant, survey),
        report=build_report_config(plant),
        environment=EnvironmentSpec(
            create_simulator=_SimulatorFactory(plant.definition, survey),
            create_adapter=partial(PlantAdapter, plant),
            step_seconds=parameters.period,
            time_limit=lambda: survey.time_limit,
            max_batch_size=lambda: survey.max_batch_size,
            describe_seeding_problem=lambda: survey.traits.seeding_problem,
            success_label="succeeded",
            parse_logged_action=plant.action_map.parse_logged_action,
        ),
        features=FeatureSpec(
            descriptions=plant.feature_units,
            derived_names=tuple(name for name in plant.feature_units if name not in plant.layout.units),
            estimate_name=next(iter(plant.feature_names.strengths), None),
            get_templates=lambda: {INFERRED_TEMPLATE_NAME: survey.template},
            create_extractor=partial(PlantFeatureExtractor, plant.feature_names, plant.model),
            define_history=partial(define_plant_history, plant, None),
        ),
        teachers=TeacherSpec(
            names=teacher_names,
            create_teacher=partial(create_teacher, plant),
            names_with_costs=("mpc",) if "mpc" in teacher_names and plant.codec.is_discrete else (),
            near_tie=parameters.near_tie,
            adapt_user_policy=partial(adapt_user_policy, plant),
        ),
        rl=RlTaskConfig(
            algorithms=("ppo", "dqn") if plant.codec.is_discrete else ("ppo",),
            create_env=lambda distributions: PlantRlEnv(survey.env_config, plant.codec, distributions),
            preprocess_observations=convert_observations,
            field_units=plant.layout.units,
            is_sequential=lambda: survey.traits.is_sequential,
        ),
        safety=_build_safety_spec(plant, survey),
        scenarios=ScenarioSpec(
            find_distribution=partial(find_distribution, plant, lambda: survey.episode_seconds),
            load_distribution=partial(load_distribution, plant),
            random_faults=lambda: survey.random_faults,
        ),
        defaults=TaskDefaults(
            seeds="3000-3099",
            faults=f"1,{default_strength:f}" if default_strength else "1",
            fault_at=lambda: survey.episode_steps // 10 * parameters.period,
            explore=EXPLORATION_FRACTION,
            collect="mixed",
            return_tolerance=RETURN_TOLERANCE,
            demo=lambda: build_demo_defaults(
                survey.episode_steps, is_discrete=plant.codec.is_discrete, has_setpoints=bool(plant.setpoints)
            ),
        ),
    )


# By fingerprint. An entry holds the user's objects, so it serves only a plant that has those same objects.
_cache: dict[str, tuple[Plant, Task]] = {}


def _have_same_objects(first: Plant, second: Plant) -> bool:
    return all(value is getattr(second, name) for name, value in vars(first).items() if name != "name")


def build_plant_task(plant: Plant, source_digest: bytes = b"") -> Task:
    """Return the task of `plant`. It is cached until the plant's code, or any value that it reads, changes.

    Args:
        plant: The user's definition.
        source_digest: The digest of its source files, from `load_plant`.
    """
    fingerprint = hashlib.sha256(source_digest + compute_plant_digest(plant).encode()).hexdigest()
    entry = _cache.pop(fingerprint, None)
    if entry is None or not _have_same_objects(entry[0], plant):
        with ignore_changes(plant):
            validated_plant = ValidatedPlant(plant)
        # A worker that imported these modules would miss any change made since, and a remote one has no such files.
        for module in list_user_modules(plant):
            cloudpickle.register_pickle_by_value(module)
        entry = plant, _assemble_task(validated_plant, PlantSurvey(validated_plant), fingerprint)
    _cache[fingerprint] = entry
    if len(_cache) > MAX_CACHED_TASKS:
        del _cache[next(iter(_cache))]
    return entry[1]
