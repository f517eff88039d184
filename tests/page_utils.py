"""Shared by the tests of reports and of the viewer."""

import html
import re

import gymnasium
import numpy as np

from lunar_pilot.pipeline import Plant

DESKTOP = {"width": 1280, "height": 720}
PHONE = {"width": 375, "height": 667}
TANK_STEP_COUNT = 20
TANK_LEVEL_LIMITS = (-0.0469, 2.0)


def read_page_text(path):
    """Return the visible text of a report, with single spaces."""
    body = path.read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", re.sub(r"</?dfn>", "", body))).split())


def get_panel(page, name):
    return page.get_by_role("region", name=name)


def is_unobscured(page, locator):
    """Return whether the element is wholly inside the viewport, and above the playback bar."""
    box = locator.bounding_box()
    bottom = min(page.viewport_size["height"], page.locator(".transport").bounding_box()["y"])
    return box["y"] >= 0 and box["y"] + box["height"] <= bottom


class TankEnv(gymnasium.Env):
    """The observation is (level, temperature, target). The two inputs move the first two entries."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    dt = 0.02

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([self.np_random.uniform(0.2, 0.8), 20.0, 1.0])
        self.strength = 1.0
        self.step_count = 0
        return self.state.copy(), {}

    def step(self, action):
        inputs = action if isinstance(self.action_space, gymnasium.spaces.Box) else action - 1
        self.state[:2] += 0.1 * self.strength * inputs
        self.step_count += 1
        return self.state.copy(), -abs(self.state[0] - self.state[2]), False, self.step_count >= TANK_STEP_COUNT, {}


def control_tank(observation):
    return np.array([np.clip(5 * (observation[2] - observation[0]), -1, 1), 0.0])


def make_tank_plant(**overrides):
    """Return a continuous plant with a setpoint, a safe set and a fault. Its episodes take microseconds."""
    low, high = TANK_LEVEL_LIMITS
    parameters = {
        "env": lambda: TankEnv(gymnasium.spaces.Box(-1, 1, (2,), np.float64)),
        "teacher": control_tank,
        "fields": {"level": "m", "temperature": "C", "target": "m"},
        "actuators": {"pump": "L/s", "heater": "kW"},
        "setpoints": {"target": (0.5, 1.5)},
        "safe": lambda state: min(state[0] - low, high - state[0]),
        "success": lambda observation, _: abs(observation[0] - observation[2]) < 0.05,
        "fault": lambda env, strength: setattr(env.unwrapped, "strength", strength),
        "worst": 0.7,
        "name": "tank",
    }
    return Plant(**(parameters | overrides))


def make_multi_discrete_tank_plant():
    return make_tank_plant(
        env=lambda: TankEnv(gymnasium.spaces.MultiDiscrete([3, 3])),
        teacher=lambda observation: np.array([1 + int(np.sign(round(observation[2] - observation[0], 1))), 1]),
        actuators=None,
        actions={"pump": ["drain", "shut", "fill"], "heater": ["cool", "off", "heat"]},
    )
