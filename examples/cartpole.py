"""Balance a pole while the cart's motor weakens, with a model in place of a teacher.

lunar-pilot demo --task examples/cartpole.py --out runs/cartpole
"""

import math

from lunar_pilot.pipeline import Plant

FORCE = 10.0  # N
MASS = 1.1  # kg, of the cart and the pole
POLE_MASS = 0.1  # kg
HALF_LENGTH = 0.5  # m
GRAVITY = 9.8  # m/s^2
PERIOD = 0.02  # s


def step(state, action, strength):
    """`strength` is the fraction of its rated force that the motor still gives. It is estimated on board."""
    position, speed, angle, spin = state
    sin = math.sin(angle)
    cos = math.cos(angle)
    acceleration = (strength * FORCE * (2 * action - 1) + POLE_MASS * HALF_LENGTH * spin**2 * sin) / MASS
    spin_rate = (GRAVITY * sin - cos * acceleration) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / MASS))
    acceleration -= POLE_MASS * HALF_LENGTH * spin_rate * cos / MASS
    return position + PERIOD * speed, speed + PERIOD * acceleration, angle + PERIOD * spin, spin + PERIOD * spin_rate


def cost(state, action):
    """To come back to the middle, the pole must first lean that way."""
    position, speed, angle, spin = state
    target_angle = -0.05 * position - 0.1 * speed
    return 100 * (angle - target_angle + 0.25 * spin) ** 2


def safe(state):
    """The pole is within 7 degrees of upright, and one second at this speed keeps the cart within 1.2 m."""
    position, speed, angle, _ = state
    return abs(position + speed) < 1.2 and abs(angle) < 0.12


def weaken_motor(env, strength):
    env.unwrapped.force_mag = FORCE * strength


plant = Plant(
    "CartPole-v1",
    fields={"position": "m", "speed": "m/s", "angle": "rad", "spin": "rad/s"},
    actions=["push left", "push right"],
    step=step,
    cost=cost,
    safe=safe,
    fault=weaken_motor,
    worst=0.4,
    period=PERIOD,
)
