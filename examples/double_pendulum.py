"""Balance MuJoCo's inverted double pendulum, with a linear-quadratic regulator as the teacher.

lunar-pilot demo --task examples/double_pendulum.py --out runs/double-pendulum
"""

import gymnasium
import numpy as np
from scipy.linalg import solve_discrete_are

from lunar_pilot.pipeline import Plant

ENV_ID = "InvertedDoublePendulum-v5"
STATE_WEIGHTS = np.diag([1.0, 1.0, 1.0, 0.1, 0.1, 0.1])  # three positions, then their velocities
ACTION_WEIGHT = np.array([[10.0]])
PERTURBATION = 1e-5


def compute_gain():
    """Linearise one step of the simulator about the upright state, and solve the Riccati equation."""
    env = gymnasium.make(ENV_ID).unwrapped

    def compute_next_state(inputs):
        env.set_state(inputs[:3], inputs[3:6])
        env.step(inputs[6:])
        return env.state_vector()

    differences = [compute_next_state(delta) - compute_next_state(-delta) for delta in PERTURBATION * np.eye(7)]
    dynamics, control = np.hsplit(np.transpose(differences) / (2 * PERTURBATION), [6])
    cost_to_go = solve_discrete_are(dynamics, control, STATE_WEIGHTS, ACTION_WEIGHT)
    return np.linalg.solve(ACTION_WEIGHT + control.T @ cost_to_go @ control, control.T @ cost_to_go @ dynamics)


GAIN = compute_gain()


def compute_action(observation):
    angles = np.arctan2(observation[1:3], observation[3:5])
    state = np.concatenate([observation[:1], angles, observation[5:8]])
    return np.clip(-GAIN @ state, -1, 1)


plant = Plant(
    ENV_ID,
    teacher=compute_action,
    fields={
        "position": "m",
        "lower_sine": "",
        "upper_sine": "",
        "lower_cosine": "",
        "upper_cosine": "",
        "speed": "m/s",
        "lower_spin": "rad/s",
        "upper_spin": "rad/s",
        "end_stop_force": "N",
    },
    actuators={"push": ""},
)
