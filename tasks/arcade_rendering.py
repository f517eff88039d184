"""How the task `arcade` appears in reports, replays and the live lab."""

import numpy as np

from lunar_pilot.core.records import Floats
from lunar_pilot.core.validation import translate_validation_errors
from lunar_pilot.tasks.arcade_distribution import InstructedDistribution, resolve_map
from lunar_pilot.tasks.lander_report import MEAN_FUEL, READOUTS, STRENGTH_LABEL
from lunar_pilot.tasks.rendering import LanderState, LandingLimit, RenderConfig, ReportConfig, ResultMetric, Scene
from lunar_pilot.teachers.arcade.mpc import MPC_CONFIGS, ArcadeMpc
from lunar_pilot.worlds.arcade import physics
from lunar_pilot.worlds.arcade.maps import MAPS
from lunar_pilot.worlds.arcade.simulator import ArcadeEpisodeConfig, Start

WRONG_PAD_OUTCOMES = ("off_pad", "landed")  # of a failed episode; format 1 records have the second
LANDING_LIMITS = (
    LandingLimit("vy", "vertical speed", physics.MAX_LANDING_DESCENT_RATE, "m/s"),
    LandingLimit("vx", "horizontal speed", physics.MAX_LANDING_VX, "m/s"),
    LandingLimit("tilt", "tilt", physics.MAX_LANDING_TILT, "degrees"),
)


def _build_scene(config: ArcadeEpisodeConfig) -> Scene:
    pads = np.array([(pad.left, pad.right, pad.height) for pad in config.map.pads])
    return Scene(np.array(config.map.points), pads, config.pad, physics.CEILING)


def _compute_states(observations: Floats) -> Floats:
    states = observations[:, [physics.X, physics.Y, physics.VX, physics.VY, physics.TILT]]
    return states - LanderState(x=0, y=physics.RADIUS, vx=0, vy=0, tilt=0)


def _load_map(path: str) -> InstructedDistribution:
    """The lab sets each start itself, so this uses one that no terrain can cover, and not the published one."""
    start = Start(x=physics.WIDTH / 2, y=physics.CEILING)
    with translate_validation_errors(path):
        return InstructedDistribution(map=resolve_map(path), start=start)


RENDER_CONFIG = RenderConfig(
    parse_config=ArcadeEpisodeConfig.model_validate_json,
    build_scene=_build_scene,
    compute_states=_compute_states,
    create_forecaster=lambda: ArcadeMpc(MPC_CONFIGS["mpc"]),
    size=physics.RADIUS,
    flames=[(turn, throttle) for turn in (-1, 0, 1) for throttle in (0, 0.5, 1)],
    readouts=READOUTS | {"fuel": "fuel"},
    landing_limits=LANDING_LIMITS,
    default_start=LanderState(x=330, y=420, vx=4, vy=-8, tilt=0),
    build_start=lambda state: Start(**state._replace(y=state.y + physics.RADIUS)._asdict()),
    map_names=(*MAPS, "random"),
    load_map=_load_map,
)
REPORT_CONFIG = ReportConfig(
    success_rule="A flight has landed if it touches down on its target pad within these limits: "
    + ", ".join(f"{limit.label} {limit.maximum:g} {limit.unit}" for limit in LANDING_LIMITS)
    + ".",
    failure_labels=dict.fromkeys(WRONG_PAD_OUTCOMES, "landed on another pad"),
    target_label="pad",
    strength_label=STRENGTH_LABEL,
    estimates={"engine": "engine", "turn": "steering"},
    result_metrics=(
        ResultMetric(
            key="wrong_pad",
            label="On another pad",
            note="A soft landing on another pad is a failure.",
            compute=lambda episodes: int(
                (np.isin(episodes["outcome"], WRONG_PAD_OUTCOMES) & ~episodes["landed"]).sum()
            ),
        ),
        MEAN_FUEL,
    ),
)
