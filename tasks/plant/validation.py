"""A `Plant`, checked against its environment. This resets one environment, and never calls the teacher."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any

import gymnasium
import numpy as np
from pydantic import Field

from lunar_pilot.core.actions import MultiDiscreteCodec
from lunar_pilot.core.errors import InputError, wrap_user_errors
from lunar_pilot.core.records import HINT
from lunar_pilot.core.validation import Name, Record, lookup_by_name, normalize_name, translate_validation_errors
from lunar_pilot.prompts.history import MAX_RECENT_STEPS
from lunar_pilot.tasks.plant.definition import FaultFunction, Plant
from lunar_pilot.tasks.plant.features import FeatureNames
from lunar_pilot.tasks.plant.instructions import build_plant_instructions, infer_objective_setpoints
from lunar_pilot.teachers.plant.actions import DiscreteActionMap, create_action_map
from lunar_pilot.teachers.plant.adapter import UserTeacher
from lunar_pilot.teachers.plant.model import PlantModel
from lunar_pilot.teachers.plant.spec import PlantSpec
from lunar_pilot.worlds.faults import DEFAULT_PART, Bounds
from lunar_pilot.worlds.global_rng import GlobalRngStream
from lunar_pilot.worlds.observations import ObservationLayout
from lunar_pilot.worlds.plant import PlantEnvConfig
from lunar_pilot.worlds.plant_distribution import MAX_DELAY_STEPS

MAX_EPISODE_STEPS = 100_000
DEFAULT_EPISODE_STEPS = 1000  # for an environment that never ends an episode
STRENGTH_FEATURE = "strength"


class PlantParameters(Record, frozen=True):
    """The numbers of a `Plant`, with the defaults that come from its environment."""

    worst: dict[Name[str], Annotated[float, Field(gt=0, le=1)]]
    noise: dict[Name[str], Annotated[float, Field(ge=0)]]
    setpoints: dict[Name[str], Bounds]
    objectives: dict[Name[str], Annotated[dict[Name[str], float], Field(min_length=1)]]
    wordings: dict[Name[str], Annotated[tuple[str, ...], Field(min_length=1)]]
    delay: int = Field(ge=0, le=MAX_DELAY_STEPS)
    history: int | None = Field(ge=0, le=MAX_RECENT_STEPS)
    period: float = Field(gt=0)
    horizon: int = Field(ge=1, le=200)
    beam: int = Field(ge=1, le=1024)
    near_tie: float = Field(ge=0)
    max_episode_steps: int | None = Field(ge=1, le=MAX_EPISODE_STEPS)


def _validate_combination(plant: Plant) -> None:
    if not (isinstance(plant.env, str | gymnasium.Env) or callable(plant.env)):
        raise InputError(f"env: give an id, or a function that creates an environment, not {plant.env!r:.100}")
    for name in ("success", "step", "cost", "safe", "backup", "set_setpoint"):
        if (function := getattr(plant, name)) is not None and not callable(function):
            raise InputError(f"{name}: give a function, not {function!r:.100}")
    if plant.cost is not None and plant.step is None:
        raise InputError("`cost` needs `step`: the MPC plans with both")
    if plant.backup is not None and (plant.step is None or plant.safe is None):
        raise InputError("`backup` is for the recover shield, which needs `step` and `safe`")
    if plant.objectives and not plant.wordings:
        raise InputError('`objectives` needs `wordings`, such as {"gentle": ["take it slowly"]}')
    if plant.wordings and plant.set_setpoint is None:
        raise InputError("`wordings` needs `set_setpoint`, through which an instruction reaches the environment")
    if plant.set_setpoint is not None and not (plant.setpoints or plant.objectives):
        raise InputError('`set_setpoint` needs `setpoints`, such as {"target": (0.5, 2.0)}')


def _read_faults(plant: Plant) -> dict[str, FaultFunction]:
    """Return the fault functions by part."""
    if plant.fault is None:
        return {}
    named = plant.fault if isinstance(plant.fault, Mapping) else {DEFAULT_PART: plant.fault}
    faults = {normalize_name(str(name)): function for name, function in named.items()}
    if not all(map(callable, faults.values())) or not len(faults) == len(named) > 0 or "" in faults:
        raise InputError("fault: give a function of (env, strength), or a dict of them with different names")
    if len(faults) > 1 and DEFAULT_PART in faults:
        raise InputError(f"fault: among several faults, the name {DEFAULT_PART!r} means any one of them: rename it")
    return faults


def _create_env_factory(env: Any) -> Callable[[], Any]:
    if isinstance(env, str):
        return partial(gymnasium.make, env, disable_env_checker=True)
    return (lambda: env) if isinstance(env, gymnasium.Env) else env


class ValidatedPlant:
    """Everything about a plant that can be known without running an episode.

    Attributes:
        definition: The user's `Plant`.
        env_config: The environment's configuration, before probing sets its traits, step limit and success rule.
        feature_units: Each feature's unit, by name.
        declared_ranges: The (low, high) range of each feature that has a declared one.
        history_steps: The number of earlier steps that the default template shows.
        instructions: What sentences can set, if the plant has `wordings`.
        model: The compiled `step`, `cost`, `safe` and `backup`, if there is a `step`.
        teacher: The user's teacher, if there is one.
    """

    def __init__(self, plant: Plant) -> None:
        _validate_combination(plant)
        self.definition = plant
        self.faults = _read_faults(plant)
        self.has_named_faults = isinstance(plant.fault, Mapping)
        create_env = _create_env_factory(plant.env)
        with wrap_user_errors("the environment"), GlobalRngStream(0).activate_state():
            # Not closed here, because the factory may return the same instance again.
            env = create_env()
            if not hasattr(env, "observation_space") or not hasattr(env, "unwrapped"):
                raise InputError(f"env: the function returned {env!r:.100}, which is not a Gymnasium environment")
            first_step = env.reset(seed=0)
            if not isinstance(first_step, tuple) or len(first_step) != 2:
                raise InputError(f"the environment's reset must return (observation, info), not {first_step!r:.100}")
            self.layout = ObservationLayout(env, first_step[0], plant.fields)
            self.example_state = self.layout.flatten_observation(first_step[0])
            self.spaces = env.observation_space, env.action_space
            self.action_map = create_action_map(env.action_space, plant.actions, plant.actuators)
            self.reward_threshold: float | None = getattr(env.spec, "reward_threshold", None)
            self.parameters = self._read_parameters(env)
        self.codec = self.action_map.codec
        if isinstance(self.codec, MultiDiscreteCodec) and plant.cost is not None and plant.teacher is None:
            raise InputError(
                "the MPC cannot plan MultiDiscrete parts: give a `teacher`, or list whole values in `actions`"
            )
        field_indices = {name: index for index, name in enumerate(self.layout.units)}
        self.setpoints = {
            name: (lookup_by_name("field in setpoints:", name, field_indices), low, high)
            for name, (low, high) in self.parameters.setpoints.items()
        }
        self.instructions = None
        if self.parameters.wordings:
            self.setpoints = infer_objective_setpoints(self.parameters.objectives, field_indices) | self.setpoints
            self.instructions = build_plant_instructions(
                self.parameters.wordings,
                self.parameters.objectives,
                self.setpoints,
                self.layout.units,
                self.parameters.period,
            )
        noise_std = np.zeros(len(field_indices))
        for name, std in self.parameters.noise.items():
            noise_std[lookup_by_name("field in noise:", name, field_indices)] = std
        self.env_config = PlantEnvConfig(
            create_env=create_env,
            layout=self.layout,
            to_env_action=self.action_map.to_env_action,
            noop_action=self.codec.noop_action,
            max_steps=self.parameters.max_episode_steps or DEFAULT_EPISODE_STEPS,
            step_seconds=self.parameters.period,
            noise_std=noise_std,
            faults=self.faults,
            set_setpoint=plant.set_setpoint,
            safe=getattr(plant.safe, "py_func", plant.safe),  # numba would freeze the globals that it reads
        )
        self.model = PlantModel(self._build_spec(plant.step)) if plant.step else None
        self._name_features()
        self.teacher = None if plant.teacher is None else self.wrap_teacher(plant.teacher)

    def _read_parameters(self, env: Any) -> PlantParameters:
        plant = self.definition
        fault_names = list(self.faults) or [DEFAULT_PART]
        with translate_validation_errors(plant):
            parameters = PlantParameters.model_validate(
                {name: getattr(plant, name) for name in ("delay", "history", "horizon", "beam", "near_tie")}
                | {
                    name: {} if getattr(plant, name) is None else getattr(plant, name)
                    for name in ("noise", "setpoints", "objectives", "wordings")
                }
                | {
                    "worst": plant.worst
                    if isinstance(plant.worst, Mapping)
                    else dict.fromkeys(fault_names, plant.worst),
                    "period": getattr(env.unwrapped, "dt", 1.0) if plant.period is None else plant.period,
                    "max_episode_steps": getattr(env.spec, "max_episode_steps", None),
                }
            )
        if parameters.worst.keys() != set(fault_names):
            raise InputError(f"worst: give one number, or one for each name in `fault`, not {plant.worst}")
        worst = {name: parameters.worst[name] if self.faults else 1.0 for name in fault_names}
        return parameters.model_copy(update={"worst": worst})

    def _build_spec(self, step: Callable[..., Any]) -> PlantSpec:
        action_map = self.action_map
        return PlantSpec(
            step=step,
            cost=self.definition.cost,
            safe=self.definition.safe,
            backup=self.definition.backup,
            field_names=tuple(self.layout.units),
            example_state=self.example_state,
            action_values=action_map.get_model_actions() if isinstance(action_map, DiscreteActionMap) else None,
            action_low=action_map.low,
            action_high=action_map.high,
            is_continuous=self.codec.is_continuous,
            noop_action=np.asarray(self.codec.noop_action),
            fault_names=tuple(self.parameters.worst),
            has_named_faults=self.has_named_faults,
            worst_strengths=np.array(list(self.parameters.worst.values())),
            noise_std=self.env_config.noise_std,
            delay_steps=self.parameters.delay,
            setpoint_bounds={index: (low, high) for index, low, high in self.setpoints.values()},
            step_seconds=self.parameters.period,
            max_episode_steps=self.env_config.max_steps,
        )

    def _name_features(self) -> None:
        units = self.layout.units
        features = list(units.items())
        self.declared_ranges = {name: (low, high) for name, (_, low, high) in self.setpoints.items()}
        strength_names = []
        if self.model and self.model.is_adaptive:
            for part, worst in self.parameters.worst.items():
                strength_names.append(f"{part}_{STRENGTH_FEATURE}" if self.has_named_faults else STRENGTH_FEATURE)
                features.append((strength_names[-1], "%"))
                self.declared_ranges[strength_names[-1]] = (100 * worst, 100.0)
        name, count = Counter([HINT, *(name for name, _ in features)]).most_common(1)[0]
        if count > 1:
            raise InputError(f"fields: the name {name!r} is reserved for another feature of this plant: rename it")
        self.feature_units = dict(features)
        self.feature_names = FeatureNames(tuple(units), tuple(strength_names))
        has_hidden_fault = bool(self.faults) and not strength_names
        self.history_steps = int(has_hidden_fault) if self.parameters.history is None else self.parameters.history

    def wrap_teacher(self, teacher: Any) -> UserTeacher:
        """Bind a user's function, class, object or model to this plant's observations and actions."""
        nominal_strength: Any = None
        if self.feature_names.strengths:
            nominal_strength = np.ones(len(self.faults)) if self.has_named_faults else 1.0
        restore_observation = self.layout.restore_observation
        return UserTeacher(teacher, self.action_map, restore_observation, self.example_state, nominal_strength)
