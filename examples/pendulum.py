"""Swing a pendulum up, with a plain function as the teacher.

lunar-pilot demo --task examples/pendulum.py --out runs/pendulum
"""

import math

from lunar_pilot.pipeline import Plant

MAX_TORQUE = 2  # N m
BALANCE_HEIGHT = 0.85  # m; above it the linear law takes over


def select_torque(observation):
    """Add energy until the pendulum can just reach the top, and then balance it."""
    height, sideways, speed = observation
    if height > BALANCE_HEIGHT:
        torque = -12 * math.atan2(sideways, height) - 2.5 * speed
    else:
        energy_deficit = 15 * (1 - height) - speed**2 / 2
        torque = math.copysign(1, speed) * energy_deficit
    return max(-MAX_TORQUE, min(MAX_TORQUE, torque))


def is_upright(observation, episode_return):
    return observation[0] > 0.98 and abs(observation[2]) < 1


plant = Plant(
    "Pendulum-v1",
    teacher=select_torque,
    fields={"height": "m", "sideways": "m", "speed": "rad/s"},
    # The student chooses among these torques. With actuators={"torque": "N m"} instead, it gives any from -2 to 2.
    actions={"hard clockwise": -2, "clockwise": -1, "none": 0, "anticlockwise": 1, "hard anticlockwise": 2},
    success=is_upright,
)
