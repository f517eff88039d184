"""Tell a drone in words where to hover and how fast to get there.

lunar-pilot demo --task examples/drone.py --out runs/drone
lunar-pilot shield-eval runs/drone --task examples/drone.py --instruction "climb to 2.3 m" --out runs/drone-told
"""

import gymnasium
import numpy as np

from lunar_pilot.pipeline import Plant

MASS = 0.5  # kg
DRAG = 0.2  # 1/s
MAX_FORCE = 2.0  # N, sideways, and above or below the weight
STEP_SECONDS = 0.1
EPISODE_STEPS = 160
POSITION_GAIN = 1.5  # 1/s
VELOCITY_GAIN = 4.0  # 1/s


class DroneEnv(gymnasium.Env):
    """A point mass in a vertical plane. The observation is x, z, vx and vz, and then the three setpoints."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (7,), np.float64)
    action_space = gymnasium.spaces.Box(-MAX_FORCE, MAX_FORCE, (2,), np.float64)
    dt = STEP_SECONDS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.location = self.np_random.uniform([-1.5, 0.5], [1.5, 2.5])
        self.velocity = np.zeros(2)
        self.setpoints = {"position": 0.0, "height": 1.5, "max_speed": 1.5}
        self.step_count = 0
        return self.get_observation(), {}

    def get_observation(self):
        return np.array([*self.location, *self.velocity, *self.setpoints.values()])

    def step(self, action):
        self.velocity += STEP_SECONDS * (np.clip(action, -MAX_FORCE, MAX_FORCE) / MASS - DRAG * self.velocity)
        self.location += STEP_SECONDS * self.velocity
        self.step_count += 1
        position, height, max_speed = self.setpoints.values()
        overspeed = max(0.0, np.abs(self.velocity).max() - max_speed)
        reward = np.exp(-np.linalg.norm(self.location - [position, height])) - overspeed
        return self.get_observation(), float(reward), False, self.step_count >= EPISODE_STEPS, {}


def select_forces(observation):
    """The teacher: a position loop whose output is limited to `max_speed`, round a velocity loop."""
    x, z, vx, vz, position, height, max_speed = observation
    reference = np.clip(POSITION_GAIN * np.array([position - x, height - z]), -max_speed, max_speed)
    return np.clip(MASS * VELOCITY_GAIN * (reference - [vx, vz]), -MAX_FORCE, MAX_FORCE)


def success(observation, episode_return):
    """The drone ends within 10 cm of its setpoints."""
    return np.linalg.norm(observation[:2] - observation[4:6]) < 0.1


def set_setpoint(env, name, value):
    env.unwrapped.setpoints[name] = value


# A language model wrote these sample wordings.
WORDINGS = {
    "height": ["climb to {}", "descend to {}", "hover at {}", "hold an altitude of {}"],
    "position": ["move to position {}", "go to {} right of centre", "go to {-} left of centre"],
    "gentle": ["gently", "take it slowly", "fly smoothly"],
    "brisk": ["quickly", "as fast as you can", "hurry"],
}

plant = Plant(
    DroneEnv,
    teacher=select_forces,
    fields={"x": "m", "z": "m", "vx": "m/s", "vz": "m/s", "position": "m", "height": "m", "max_speed": "m/s"},
    actuators={"side_force": "N", "lift": "N"},
    success=success,
    setpoints={"position": (-2.0, 2.0), "height": (0.5, 3.0)},
    objectives={"gentle": {"max_speed": 0.7}, "brisk": {"max_speed": 1.5}},
    wordings=WORDINGS,
    set_setpoint=set_setpoint,
)
