"""Hold a stirred-tank reactor's product concentration at a setpoint, with do-mpc's nonlinear MPC as the teacher.

The van de Vusse reaction A -> B -> C, 2A -> D, with the parameters of Klatt and Engell (1998).

lunar-pilot demo --task examples/reactor.py --out runs/reactor
"""

import warnings

import casadi
import gymnasium
import numpy as np

from lunar_pilot.pipeline import Plant

with warnings.catch_warnings(action="ignore"):  # it warns of optional features that are not installed
    import do_mpc

STEP_HOURS = 0.005
SUBSTEP_COUNT = 4
EPISODE_STEPS = 50
TARGET_RANGE = (0.6, 1.0)  # mol/L of B
MAX_TEMPERATURE = 140.0  # degrees Celsius
ACTION_LOW = np.array([5.0, -8500.0])  # feed rate in 1/h, and heat flow into the jacket in kJ/h
ACTION_HIGH = np.array([100.0, 0.0])


def compute_derivatives(state, action, exp):
    """Return each state's rate of change per hour. `exp` is NumPy's or CasADi's."""
    reactant, product, temperature, jacket = state[0], state[1], state[2], state[3]
    main_rate = 1.287e12 * exp(-9758.3 / (temperature + 273.15))
    side_rate = 9.043e9 * exp(-8560.0 / (temperature + 273.15))
    reaction_heat = -4.2 * main_rate * reactant + 11.0 * main_rate * product + 41.85 * side_rate * reactant**2
    jacket_heat = 4032 * 0.215 * (jacket - temperature)
    return (
        action[0] * (5.1 - reactant) - main_rate * reactant - side_rate * reactant**2,
        -action[0] * product + main_rate * (reactant - product),
        action[0] * (130 - temperature) + (reaction_heat + jacket_heat / 10.01) / (0.9342 * 3.01),
        (action[1] - jacket_heat) / (5.0 * 2.0),
        0 * state[4],
    )


def step(state, action):
    """Integrate over one step by the midpoint method."""
    substep_hours = STEP_HOURS / SUBSTEP_COUNT
    for _ in range(SUBSTEP_COUNT):
        midpoint = state + substep_hours / 2 * np.array(compute_derivatives(state, action, np.exp))
        state = state + substep_hours * np.array(compute_derivatives(midpoint, action, np.exp))
    return state


def compute_cost(state, action):
    """The tracking error, and small costs for feed and cooling."""
    return 100 * (state[1] - state[4]) ** 2 + 0.5 * (action[0] / 100) ** 2 + 0.05 * (action[1] / 8500) ** 2


class ReactorEnv(gymnasium.Env):
    dt = STEP_HOURS * 3600
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (5,), np.float64)
    action_space = gymnasium.spaces.Box(ACTION_LOW, ACTION_HIGH, dtype=np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        low = 0.6, 0.4, 125, 120, TARGET_RANGE[0]
        high = 1.8, 1.0, 135, 135, TARGET_RANGE[1]
        self.state = self.np_random.uniform(low, high)
        self.step_count = 0
        return self.state.copy(), {}

    def step(self, action):
        self.state = step(self.state, action)
        self.step_count += 1
        return self.state.copy(), -compute_cost(self.state, action), False, self.step_count >= EPISODE_STEPS, {}


def build_mpc():
    """The setpoint is a fifth state that never changes. The MPC keeps 1 degree below the temperature limit."""
    model = do_mpc.model.Model("continuous")
    state = model.set_variable("_x", "state", (5, 1))
    action = model.set_variable("_u", "action", (2, 1))
    model.set_rhs("state", casadi.vertcat(*compute_derivatives(state, action, casadi.exp)))
    model.setup()

    mpc = do_mpc.controller.MPC(model)
    mpc.settings.n_horizon = 10
    mpc.settings.t_step = STEP_HOURS
    mpc.settings.store_lagr_multiplier = False
    mpc.settings.supress_ipopt_output()
    mpc.scaling["_x", "state"] = np.array([1, 1, 100, 100, 1])
    mpc.scaling["_u", "action"] = np.array([100, 2000])
    mpc.set_objective(lterm=compute_cost(state, action), mterm=compute_cost(state, (0, 0)))
    mpc.bounds["lower", "_u", "action"] = ACTION_LOW
    mpc.bounds["upper", "_u", "action"] = ACTION_HIGH
    mpc.set_nl_cons("temperature", state[2], MAX_TEMPERATURE - 1, soft_constraint=True, penalty_term_cons=10)
    with warnings.catch_warnings(action="ignore"):  # it warns that changes of the input cost nothing
        mpc.setup()
    return mpc


class ReactorMpc:
    def __init__(self):
        self.mpc = build_mpc()
        self.reset()

    def reset(self):
        self.mpc.reset_history()
        self.mpc.x0 = np.array([1.2, 0.8, 130, 128, 0.8])
        self.mpc.u0 = np.array([20, -2000])
        self.mpc.set_initial_guess()

    def act(self, observation):
        action = self.mpc.make_step(observation).ravel()
        return action if self.mpc.solver_stats["success"] else None


def set_setpoint(env, name, value):
    env.unwrapped.state[4] = value


plant = Plant(
    ReactorEnv,
    teacher=ReactorMpc(),
    fields={"reactant": "mol/L", "product": "mol/L", "temperature": "C", "jacket": "C", "target": "mol/L"},
    actuators={"feed": "1/h", "heat": "kJ/h"},
    setpoints={"target": TARGET_RANGE},
    set_setpoint=set_setpoint,
    safe=lambda state: MAX_TEMPERATURE - state[2],
    success=lambda observation, episode_return: abs(observation[1] - observation[4]) < 0.05,
)
