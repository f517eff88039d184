"""The task `gym`: Gymnasium's LunarLander-v3."""

from functools import partial
from typing import Any

import numpy as np

from lunar_pilot.core.actions import DiscreteCodec
from lunar_pilot.core.adapter import EnvironmentAdapter
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.validation import translate_validation_errors
from lunar_pilot.prompts.gym import TEMPLATES
from lunar_pilot.shield.gym import GymBackupPolicy, describe_violated_assumption
from lunar_pilot.tasks.gym_rendering import RENDER_CONFIG, REPORT_CONFIG
from lunar_pilot.tasks.task import (
    EnvironmentSpec,
    FeatureSpec,
    RlTaskConfig,
    SafetySpec,
    ScenarioSpec,
    Task,
    TaskDefaults,
    TeacherSpec,
    override_mpc_config,
    read_scenario_table,
)
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.gym.estimator import OBSERVATION_SIZE
from lunar_pilot.teachers.gym.features import FEATURE_DESCRIPTIONS, GymFeatureExtractor
from lunar_pilot.teachers.gym.model import COAST
from lunar_pilot.teachers.gym.mpc import MPC_CONFIGS, GymMpc
from lunar_pilot.teachers.gym.qp import QP_CONFIGS, QpMpc
from lunar_pilot.teachers.gym.recovery import WORST_STRENGTH
from lunar_pilot.worlds.faults import FaultRange
from lunar_pilot.worlds.gym.conditions import (
    ACTION_NAMES,
    MAX_STEPS,
    STEP_SECONDS,
    GymEpisodeDistribution,
)
from lunar_pilot.worlds.gym.env import LanderEnv, preprocess_observations
from lunar_pilot.worlds.gym.world import GymSimulator

BUILT_IN_SCENARIOS: dict[str, dict[str, Any]] = {
    "off-pad": {},
    "centred": {"start": "centred"},
    "windy": {"wind": 5, "turbulence": 0.5},
}
PHASE_ALTITUDES = {"descent (above 3 m)": 3, "approach (0.2 to 3 m)": 0.2, "touchdown (below 0.2 m)": -np.inf}


def _create_teacher(name: str, options: TeacherOptions, returns_action_costs: bool) -> Policy:
    if name not in MPC_CONFIGS:
        return QpMpc(QP_CONFIGS[name]) if name in QP_CONFIGS else GymBackupPolicy()
    if options.switching:
        raise InputError("--switching is for the task arcade: gym's engines are on/off, so they must switch")
    return GymMpc(override_mpc_config(MPC_CONFIGS[name], options), returns_action_costs=returns_action_costs)


def _find_distribution(name: str | None, map_name: str | None) -> GymEpisodeDistribution:
    if map_name:
        raise InputError("--map is for the task arcade: gym makes its terrain from the seed")
    with translate_validation_errors(name):
        return GymEpisodeDistribution.model_validate(read_scenario_table(name or "off-pad", BUILT_IN_SCENARIOS))


TASK = Task(
    name="gym",
    report=REPORT_CONFIG,
    render=RENDER_CONFIG,
    rl=RlTaskConfig(("gtrxl", "ppo", "dqn", "linear"), LanderEnv, preprocess_observations),
    actions=DiscreteCodec(ACTION_NAMES, COAST),
    environment=EnvironmentSpec(
        step_seconds=STEP_SECONDS,
        time_limit=MAX_STEPS * STEP_SECONDS,
        max_batch_size=64,
        create_simulator=GymSimulator,
        create_adapter=partial(EnvironmentAdapter, OBSERVATION_SIZE, len(ACTION_NAMES)),
    ),
    features=FeatureSpec(
        descriptions=FEATURE_DESCRIPTIONS,
        get_templates=lambda: TEMPLATES,
        create_extractor=GymFeatureExtractor,
        phases=PHASE_ALTITUDES,
        estimate_name="engine",
        phase_feature="altitude",
    ),
    teachers=TeacherSpec(
        names=(*MPC_CONFIGS, *QP_CONFIGS, "backup"),
        create_teacher=_create_teacher,
        names_with_costs=tuple(MPC_CONFIGS),
    ),
    safety=SafetySpec(
        create_backup=GymBackupPolicy,
        describe_violated_assumption=describe_violated_assumption,
    ),
    scenarios=ScenarioSpec(
        find_distribution=_find_distribution,
        load_distribution=GymEpisodeDistribution.model_validate,
        random_faults=FaultRange(strength=(WORST_STRENGTH, 1.0), at=(1.0, 5.0), chance=0.8),
        sweeps={
            "gravity (m/s²)": {value: {"gravity": value} for value in (6.0, 8.0, 10.0, 11.0, 11.9)},
            "wind (Gymnasium's wind_power)": {
                value: {"wind": value, "turbulence": value / 10} for value in (0, 5, 10, 15, 20)
            },
        },
    ),
    defaults=TaskDefaults(
        seeds="200-249",
        faults="1,0.7",
        fault_at=2.0,
        explore=0.03,  # more would keep the body awake on the ground, and a weak engine needs nearly every step
        demo={
            "generate": {"flights": 300},
            "finetune": {"steps": 800},
            "dagger": {"rounds": 4, "flights": 250, "steps": 800, "validation_flights": 100},
        },
    ),
)
