"""The task `arcade`."""

import numpy as np

from lunar_pilot.core.actions import DiscreteCodec
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.prompts.arcade import ACTION_NAMES, TEMPLATES
from lunar_pilot.prompts.arcade_history import HISTORY_TEMPLATES
from lunar_pilot.shield.arcade import ArcadeBackup, describe_violated_assumption
from lunar_pilot.tasks.arcade_adapter import ArcadeAdapter
from lunar_pilot.tasks.arcade_distribution import InstructedDistribution, resolve_distribution
from lunar_pilot.tasks.arcade_instructions import INSTRUCTIONS
from lunar_pilot.tasks.arcade_rendering import RENDER_CONFIG, REPORT_CONFIG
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
)
from lunar_pilot.tasks.teacher_options import TeacherOptions
from lunar_pilot.teachers.arcade.features import FIELDS, ArcadeFeatureExtractor
from lunar_pilot.teachers.arcade.feedback import FeedbackLaw
from lunar_pilot.teachers.arcade.mpc import MPC_CONFIGS, ArcadeMpc, RandomTargetMpc
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.env import ArcadeEnv, compute_features
from lunar_pilot.worlds.arcade.simulator import ArcadeSimulator
from lunar_pilot.worlds.faults import FaultRange

# The minimum altitude of each phase, in metres.
PHASES = {"cruise (above 150 m)": 150, "approach (20 to 150 m)": 20, "touchdown (below 20 m)": -np.inf}

# With these, nano learns in a third of the steps.
DEMO_TRAINING = {"optimizer": "shampoo", "softness": 0.3}


def _create_teacher(name: str, options: TeacherOptions, returns_action_costs: bool) -> Policy:
    if name == "wanderer":
        return RandomTargetMpc(MPC_CONFIGS["mpc"])
    if name not in MPC_CONFIGS:
        return FeedbackLaw() if name == "feedback" else ArcadeBackup()
    return ArcadeMpc(override_mpc_config(MPC_CONFIGS[name], options), returns_action_costs=returns_action_costs)


TASK = Task(
    name="arcade",
    report=REPORT_CONFIG,
    render=RENDER_CONFIG,
    instructions=INSTRUCTIONS,
    rl=RlTaskConfig(("ppo", "dqn"), ArcadeEnv, compute_features),
    actions=DiscreteCodec(ACTION_NAMES, physics.NOOP_ACTION),
    environment=EnvironmentSpec(
        step_seconds=physics.STEP_SECONDS,
        time_limit=physics.TIME_LIMIT,
        max_batch_size=256,
        create_simulator=ArcadeSimulator,
        create_adapter=ArcadeAdapter,
    ),
    features=FeatureSpec(
        descriptions=FIELDS,
        get_templates=lambda: TEMPLATES | HISTORY_TEMPLATES,
        create_extractor=ArcadeFeatureExtractor,
        phases=PHASES,
        estimate_name="engine",
        phase_feature="altitude",
    ),
    teachers=TeacherSpec(
        names=(*MPC_CONFIGS, "feedback", "backup", "wanderer"),
        create_teacher=_create_teacher,
        names_with_costs=tuple(MPC_CONFIGS),
    ),
    safety=SafetySpec(
        create_backup=ArcadeBackup,
        describe_violated_assumption=describe_violated_assumption,
    ),
    scenarios=ScenarioSpec(
        find_distribution=lambda name, map_name: resolve_distribution(name or "classic", map_name),
        load_distribution=InstructedDistribution.model_validate,
        template_scenarios={"instructed": "orders", "manner": "instructions"},
        random_faults=FaultRange(strength=(0.4, 1.0), at=(0.0, 60.0), chance=0.8),
    ),
    defaults=TaskDefaults(
        template_defaults={"instructed": {"pilot": "wanderer", "scenario": "reworded-orders"}},
        seeds="3000-3009",
        faults="1,0.7,0.4",
        fault_at=10.0,
        explore=0.3,
        demo={
            "generate": {"flights": 120},
            "dagger": {"rounds": 2, "validation_flights": 30},
            "shield-eval": {"context": 9},
        },
        nano_demo={
            "generate": {"flights": 75},
            "finetune": {"steps": 80, **DEMO_TRAINING},
            "dagger": {"rounds": 1, "flights": 90, "steps": 450, **DEMO_TRAINING},
        },
    ),
)
