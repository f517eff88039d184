"""How the task `gym` appears in reports, replays and the live lab."""

import math

import numpy as np

from lunar_pilot.core.records import Floats
from lunar_pilot.tasks.lander_report import MEAN_FUEL, READOUTS, STRENGTH_LABEL
from lunar_pilot.tasks.rendering import LanderState, RenderConfig, ReportConfig, ResultMetric, Scene
from lunar_pilot.teachers.gym.model import OBSERVATION_SCALE, TILT
from lunar_pilot.teachers.gym.mpc import MPC_CONFIGS, GymMpc
from lunar_pilot.worlds.gym.conditions import CEILING, GymEpisodeConfig, InitialState
from lunar_pilot.worlds.gym.world import FOOT_DEPTH, LunarLanderEpisode


def _build_scene(config: GymEpisodeConfig) -> Scene:
    """The origin is the centre of the pad's surface."""
    env = LunarLanderEpisode(config).env
    ground = np.array([env.sky_polys[0][0], *(polygon[1] for polygon in env.sky_polys)])
    pad_center = (env.helipad_x1 + env.helipad_x2) / 2
    pad = [env.helipad_x1 - pad_center, env.helipad_x2 - pad_center, 0]
    return Scene(ground - (pad_center, ground[len(ground) // 2, 1]), np.array([pad]), 0, CEILING)


def _compute_states(observations: Floats) -> Floats:
    """Gymnasium's angle is in radians, positive to the left."""
    return np.column_stack([observations[:, :TILT] * OBSERVATION_SCALE[:TILT], -np.degrees(observations[:, TILT])])


RENDER_CONFIG = RenderConfig(
    parse_config=GymEpisodeConfig.model_validate_json,
    build_scene=_build_scene,
    compute_states=_compute_states,
    create_forecaster=lambda: GymMpc(MPC_CONFIGS["mpc"]),
    size=FOOT_DEPTH,
    flames=[(0, 0), (-1, 0), (0, 1), (1, 0)],
    readouts=READOUTS,
    default_start=LanderState(x=-3, y=9, vx=0, vy=-1, tilt=0),
    build_start=lambda state: InitialState(**state._replace(tilt=-math.radians(state.tilt))._asdict()),
)
REPORT_CONFIG = ReportConfig(
    success_rule="A flight has landed if it comes to rest with both legs on the pad, and never hits its hull.",
    strength_label=STRENGTH_LABEL,
    result_metrics=(
        ResultMetric(
            key="rested",
            label="Rested",
            note="Landed trusts Gymnasium's leg contact flags. Rested asks Box2D whether both legs touch.",
            compute=lambda episodes: int(episodes["rested"].sum()),
        ),
        MEAN_FUEL,
    ),
)
