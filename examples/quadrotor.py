"""Fly a planar quadrotor to a hover point while either rotor weakens, with an OSQP MPC as the teacher.

lunar-pilot demo --task examples/quadrotor.py --out runs/quadrotor
"""

import gymnasium
import numpy as np
import osqp
from scipy import linalg, sparse

from lunar_pilot.pipeline import Plant

MASS = 0.5  # kg
INERTIA = 0.01  # kg m^2
ARM_LENGTH = 0.2  # m
GRAVITY = 9.81  # m/s^2
MAX_THRUST = 6.0  # N, of each rotor
STEP_SECONDS = 0.05
EPISODE_STEPS = 120
HOVER_STATE = np.array([0.0, 1.5, 0.0, 0.0, 0.0, 0.0])
DRAG = 0.05  # 1/s; the model omits it
MAX_GUST = 0.2  # m/s^2; the model omits it


def integrate_state(state, thrusts, strength, seconds):
    x, z, tilt, vx, vz, spin = state
    left = strength[0] * thrusts[0]
    right = strength[1] * thrusts[1]
    angular_acceleration = ARM_LENGTH * (left - right) / INERTIA
    mean_tilt = tilt + seconds * (spin / 2 + seconds * angular_acceleration / 6)
    ax = (left + right) * np.sin(mean_tilt) / MASS
    az = (left + right) * np.cos(mean_tilt) / MASS - GRAVITY
    return (
        x + seconds * (vx + seconds * ax / 2),
        z + seconds * (vz + seconds * az / 2),
        tilt + seconds * (spin + seconds * angular_acceleration / 2),
        vx + seconds * ax,
        vz + seconds * az,
        spin + seconds * angular_acceleration,
    )


def step(state, action, strength):
    """The model. `strength` holds the fraction of its commanded thrust that each rotor gives."""
    return integrate_state(state, action, strength, STEP_SECONDS)


def safe(state):
    """The margin to the walls, floor, ceiling and tilt limit, as a fraction of each half range."""
    return 1 - max(abs(state[0]) / 2.0, abs(state[1] - 1.5) / 1.3, abs(state[2]) / 0.8)


def simulate_step(state, action, strength, gust):
    """The true dynamics, which have a finer time step, drag and gusts. `gust` is two numbers from -1 to 1."""
    for _ in range(2):
        state = integrate_state(state, action, strength, STEP_SECONDS / 2)
    state = np.array(state)
    state[3:5] += STEP_SECONDS * (MAX_GUST * gust - DRAG * state[3:5])
    return state


class QuadrotorEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (6,), np.float64)
    action_space = gymnasium.spaces.Box(0.0, MAX_THRUST, (2,), np.float64)
    dt = STEP_SECONDS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = HOVER_STATE + self.np_random.uniform(-1, 1, 6) * [1.0, 0.7, 0.1, 0.3, 0.3, 0.3]
        self.strength = np.ones(2)
        self.step_count = 0
        return self.state.copy(), {}

    def step(self, action):
        thrusts = np.clip(action, 0, MAX_THRUST)
        self.state = simulate_step(self.state, thrusts, self.strength, self.np_random.uniform(-1, 1, 2))
        self.step_count += 1
        reward = np.exp(-np.linalg.norm(self.state[:3] - HOVER_STATE[:3]))
        has_crashed = bool(safe(self.state) < 0)
        return self.state.copy(), float(reward), has_crashed, self.step_count >= EPISODE_STEPS, {}


class QuadrotorMpc:
    """Linear MPC about hover, with thrust and tilt limits, and the LQR cost-to-go as its terminal cost.

    The variables are the state errors of steps 0 to `horizon`, and then the delivered thrusts minus hover thrust.
    """

    hover_thrust = MASS * GRAVITY / 2
    max_tilt = 0.35  # rad

    def __init__(self, horizon=20):
        dynamics = np.zeros((8, 8))
        dynamics[:3, 3:6] = np.eye(3)
        dynamics[3, 2] = GRAVITY
        dynamics[4, 6:] = 1 / MASS
        dynamics[5, 6:] = ARM_LENGTH / INERTIA, -ARM_LENGTH / INERTIA
        a, b = np.hsplit(linalg.expm(STEP_SECONDS * dynamics)[:6], [6])
        q = np.diag([4.0, 8.0, 4.0, 1.0, 2.0, 0.2])
        r = 0.5 * np.eye(2)
        costs = sparse.block_diag([*[q] * horizon, linalg.solve_discrete_are(a, b, q, r), *[r] * horizon], "csc")
        costs.eliminate_zeros()

        self.state_count = 6 * (horizon + 1)
        shift = sparse.eye(horizon + 1, k=-1, format="csc")
        transitions = sparse.hstack(
            [sparse.kron(shift, a) - sparse.eye(self.state_count), sparse.kron(shift[:, :-1], b)]
        )
        variables = sparse.eye(costs.shape[0], format="csr")
        tilts = variables[14 : self.state_count : 6]  # from step 2, when the thrusts can have changed them
        constraints = sparse.vstack([transitions, tilts, variables[self.state_count :]], "csc")
        constraints.eliminate_zeros()
        limits = [
            np.zeros(self.state_count),
            np.full(horizon - 1, self.max_tilt),
            np.full(2 * horizon, self.hover_thrust),
        ]
        self.upper = np.concatenate(limits)
        self.lower = -self.upper
        self.upper_thrusts = self.upper[-2 * horizon :].reshape(horizon, 2)
        self.solver = osqp.OSQP()
        self.solver.setup(costs, np.zeros(costs.shape[0]), constraints, self.lower, self.upper, verbose=False)

    def act(self, observation, strength):
        strength = np.maximum(strength, 0.5)
        self.lower[:6] = self.upper[:6] = HOVER_STATE - observation
        self.upper_thrusts[:] = MAX_THRUST * strength - self.hover_thrust
        self.solver.update(l=self.lower, u=self.upper)
        solution = self.solver.solve(raise_error=False)
        if "solved" not in solution.info.status:
            return None
        thrusts = self.hover_thrust + solution.x[self.state_count : self.state_count + 2]
        return np.clip(thrusts / strength, 0, MAX_THRUST)


def success(observation, episode_return):
    """The quadrotor ends within 10 cm of the hover point, and slower than 0.2 m/s."""
    return np.linalg.norm(observation[:2] - HOVER_STATE[:2]) < 0.1 and np.linalg.norm(observation[3:5]) < 0.2


def weaken_left_rotor(env, strength):
    env.unwrapped.strength[0] = strength


def weaken_right_rotor(env, strength):
    env.unwrapped.strength[1] = strength


plant = Plant(
    QuadrotorEnv,
    teacher=QuadrotorMpc,
    fields={"x": "m", "z": "m", "tilt": "rad", "vx": "m/s", "vz": "m/s", "spin": "rad/s"},
    actuators={"left": "N", "right": "N"},
    step=step,
    safe=safe,
    success=success,
    fault={"left": weaken_left_rotor, "right": weaken_right_rotor},
    worst=0.7,
)
