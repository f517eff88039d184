"""Follow a winding road with steering and throttle while the steering weakens, with an OSQP MPC as the teacher.

lunar-pilot demo --task examples/vehicle.py --out runs/vehicle
"""

import gymnasium
import numpy as np
import osqp
from scipy import sparse

from lunar_pilot.pipeline import Plant

WHEELBASE = 2.7  # m
DRAG = 0.05  # 1/s
MAX_ACTION = np.array([0.4, 3.0])  # steering angle in rad, and acceleration in m/s^2
LANE_HALF_WIDTH = 1.5  # m
STEP_SECONDS = 0.1
EPISODE_STEPS = 150
MAX_DISTURBANCE = np.array([0.05, 0.2])  # of side wind in m/s and of slope in m/s^2; the model omits both


def compute_curvature(distance):
    """The road's curvature in 1/m, at a distance along its centre line."""
    return 0.028 * np.sin(distance / 19) + 0.012 * np.sin(distance / 8 + 1)


def compute_target_speed(curvature):
    """12 m/s on a straight, and 8 m/s in the tightest bend."""
    return 12 - 2500 * curvature**2


def integrate_state(state, action, strength, seconds):
    """A kinematic bicycle in road coordinates."""
    distance, offset, heading, speed, curvature = state
    progress_rate = speed * np.cos(heading) / (1 - curvature * offset)
    turn_rate = speed * np.tan(strength * action[0]) / WHEELBASE - curvature * progress_rate
    distance = distance + seconds * progress_rate
    return (
        distance,
        offset + seconds * speed * np.sin(heading + seconds * turn_rate / 2),
        heading + seconds * turn_rate,
        speed + seconds * (action[1] - DRAG * speed),
        compute_curvature(distance),
    )


def step(state, action, strength):
    """The model. `strength` is the fraction of the commanded steering angle that reaches the wheels."""
    return integrate_state(state, action, strength, STEP_SECONDS)


def safe(state):
    """The margin to the lane's edges and to the heading and speed limits, as a fraction of each half range."""
    return 1 - max(abs(state[1]) / LANE_HALF_WIDTH, abs(state[2]) / 0.6, abs(state[3] - 10) / 6)


def simulate_step(state, action, strength, disturbance):
    """The true dynamics, which have a finer time step, wind and slope. `disturbance` is two numbers from -1 to 1."""
    for _ in range(2):
        state = integrate_state(state, action, strength, STEP_SECONDS / 2)
    state = np.array(state)
    state[1] += STEP_SECONDS * MAX_DISTURBANCE[0] * disturbance[0]
    state[3] += STEP_SECONDS * MAX_DISTURBANCE[1] * disturbance[1]
    return state


class VehicleEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (5,), np.float64)
    action_space = gymnasium.spaces.Box(-MAX_ACTION, MAX_ACTION, dtype=np.float64)
    dt = STEP_SECONDS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        start = self.np_random.uniform([0, -0.6, -0.08, 8], [300, 0.6, 0.08, 12])
        self.state = np.append(start, compute_curvature(start[0]))
        self.strength = 1.0
        self.step_count = 0
        return self.state.copy(), {}

    def step(self, action):
        action = np.clip(action, -MAX_ACTION, MAX_ACTION)
        self.state = simulate_step(self.state, action, self.strength, self.np_random.uniform(-1, 1, 2))
        self.step_count += 1
        _, offset, _, speed, curvature = self.state
        reward = np.exp(-2 * abs(offset) - 0.2 * abs(speed - compute_target_speed(curvature)))
        has_left_road = bool(safe(self.state) < 0)
        return self.state.copy(), float(reward), has_left_road, self.step_count >= EPISODE_STEPS, {}


class VehicleMpc:
    """Linear MPC with a preview of the road, linearized at the current speed, with actuator and lane limits.

    The variables are (offset, heading, speed) at steps 0 to `horizon`, and then the inputs: the curvature of the
    vehicle's path, and its acceleration.
    """

    state_weights = np.array([4.0, 20.0, 1.0])
    input_weights = np.array([1000.0, 0.3])

    def __init__(self, horizon=20):
        self.preview_seconds = STEP_SECONDS * np.arange(horizon + 1)
        self.state_count = 3 * (horizon + 1)
        weights = np.concatenate([np.tile(self.state_weights, horizon + 1), np.tile(self.input_weights, horizon)])

        # The imaginary parts mark the entries that are proportional to the speed.
        a = np.array([[1, 1j * STEP_SECONDS, 0], [0, 1, 0], [0, 0, 1 - DRAG * STEP_SECONDS]])
        b = np.array([[0, 0], [1j * STEP_SECONDS, 0], [0, STEP_SECONDS]])
        shift = sparse.eye(horizon + 1, k=-1, format="csc")
        transitions = sparse.hstack(
            [sparse.kron(shift, a) - sparse.eye(self.state_count), sparse.kron(shift[:, :-1], b)]
        )
        variables = sparse.eye(len(weights), format="csr")
        offsets = variables[9 : self.state_count : 3]  # from step 3, when the steering can have changed them
        constraints = sparse.vstack([transitions, offsets, variables[self.state_count :]], "csc")
        constraints.eliminate_zeros()
        self.entries = constraints.data.copy()
        constraints.data = self.entries.real + 10 * self.entries.imag

        limits = [np.zeros(self.state_count), np.full(horizon - 2, LANE_HALF_WIDTH), np.tile(MAX_ACTION, horizon)]
        self.upper = np.concatenate(limits)
        self.lower = -self.upper
        self.gradient = np.zeros(len(weights))
        self.solver = osqp.OSQP()
        self.solver.setup(
            sparse.diags(weights, format="csc"), self.gradient, constraints, self.lower, self.upper, verbose=False
        )

    def act(self, observation, strength):
        distance, offset, heading, speed, _ = observation
        strength = max(strength, 0.3)
        curvatures = compute_curvature(distance + speed * self.preview_seconds)
        state_count = self.state_count
        self.gradient[2:state_count:3] = -self.state_weights[2] * compute_target_speed(curvatures)
        self.gradient[state_count::2] = -self.input_weights[0] * curvatures[:-1]

        self.upper[:3] = -offset, -heading, -speed
        self.upper[4:state_count:3] = STEP_SECONDS * speed * curvatures[:-1]
        self.lower[:state_count] = self.upper[:state_count]
        curvature_rows = slice(state_count - len(self.gradient), None, 2)
        self.upper[curvature_rows] = np.tan(strength * MAX_ACTION[0]) / WHEELBASE
        self.lower[curvature_rows] = -self.upper[curvature_rows]

        entries = self.entries.real + speed * self.entries.imag
        self.solver.update(q=self.gradient, l=self.lower, u=self.upper, Ax=entries)
        solution = self.solver.solve(raise_error=False)
        if "solved" not in solution.info.status:
            return None
        path_curvature, acceleration = solution.x[state_count : state_count + 2]
        return np.clip([np.arctan(WHEELBASE * path_curvature) / strength, acceleration], -MAX_ACTION, MAX_ACTION)


def success(observation, episode_return):
    """The vehicle ends within 20 cm of the centre line, and earns 70% of the return of perfect tracking."""
    return abs(observation[1]) < 0.2 and episode_return > 0.7 * EPISODE_STEPS


def weaken_steering(env, strength):
    env.unwrapped.strength = strength


plant = Plant(
    VehicleEnv,
    teacher=VehicleMpc,
    fields={"distance": "m", "offset": "m", "heading": "rad", "speed": "m/s", "curvature": "1/m"},
    actuators={"steering": "rad", "throttle": "m/s^2"},
    step=step,
    safe=safe,
    success=success,
    fault=weaken_steering,
    worst=0.5,
)
