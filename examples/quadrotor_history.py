"""The quadrotor with no model: its teacher adapts by itself, and its student senses a weak rotor from history.

lunar-pilot demo --task examples/quadrotor_history.py --out runs/quadrotor-history
"""

from dataclasses import replace

import numpy as np
import quadrotor
from quadrotor import ARM_LENGTH, GRAVITY, INERTIA, MASS, STEP_SECONDS

FORGETTING_FACTOR = 0.8  # for each step
PRIOR_WEIGHT = 0.01  # N^2, of a healthy rotor in the estimate. It holds while a rotor is off.


class AdaptiveMpc:
    """Stands for a controller that lunar-pilot can't see into. It fits each rotor's strength by least squares."""

    def __init__(self):
        self.mpc = quadrotor.QuadrotorMpc()
        self.commanded_power = np.zeros(2)
        self.delivered_power = np.zeros(2)

    def act(self, observation):
        self.state = observation
        strength = (self.delivered_power + PRIOR_WEIGHT) / (self.commanded_power + PRIOR_WEIGHT)
        return self.mpc.act(observation, np.minimum(strength, 1))

    def observe(self, action, observation):
        tilt = (self.state[2] + observation[2]) / 2
        ax, az, angular_acceleration = (observation[3:] - self.state[3:]) / STEP_SECONDS
        total = MASS * (ax * np.sin(tilt) + (az + GRAVITY) * np.cos(tilt))
        difference = INERTIA * angular_acceleration / ARM_LENGTH
        thrusts = np.array([total + difference, total - difference]) / 2
        self.commanded_power = FORGETTING_FACTOR * self.commanded_power + action * action
        self.delivered_power = FORGETTING_FACTOR * self.delivered_power + action * thrusts


plant = replace(quadrotor.plant, teacher=AdaptiveMpc, step=None)
