"""A mass on a line as a Gymnasium environment, and two ways to run a plant: ours, and a plain loop."""

from itertools import batched
from types import SimpleNamespace

import gymnasium
import numpy as np
from gymnasium import spaces

from lunar_pilot.core.controller import Controller
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.pipeline import Plant
from lunar_pilot.pipeline.episodes import resolve_distributions
from lunar_pilot.pipeline.option_groups import RolloutOptions
from lunar_pilot.runtime.loading import create_feature_extractor
from lunar_pilot.shield.rules import HoldLastAction, NoShield
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.teacher_options import TeacherOptions

FIELDS = {"position": "m", "speed": "m/s"}
STEP_SECONDS = 0.125


class SliderEnv(gymnasium.Env):
    """It truncates itself, and has no `spec`."""

    dt = STEP_SECONDS
    step_limit = 40
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float64)
    strength = 1.0

    def sample_position(self):
        return self.np_random.uniform(-2, 2)

    def get_observation(self):
        return np.array([self.position, self.speed])

    def compute_force(self, action):
        return self.strength * float(action[0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.sample_position()
        self.speed = 0.0
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.speed += self.dt * self.compute_force(action)
        self.position += self.dt * self.speed
        self.step_count += 1
        return self.get_observation(), -abs(self.position), False, self.step_count >= self.step_limit, {}


def select_force(observation):
    return np.clip([-2 * observation[0] - 2.5 * observation[1]], -1, 1)


def predict_state(state, action, strength):
    speed = state[1] + STEP_SECONDS * strength * action[0]
    return state[0] + STEP_SECONDS * speed, speed


def set_strength(env, strength):
    env.unwrapped.strength = strength


def is_parked(observation, episode_return):
    return abs(observation[0]) < 0.2


def create_plant(env=SliderEnv, teacher=select_force, **options):
    return Plant(env, teacher=teacher, **{"fields": FIELDS, "success": is_parked} | options)


def run_plant(plant, seeds=range(4), policy=None, faults="1", template=None, **options):
    """Run the plant's teacher, or `policy`, in batches as the stages do. Returns one namespace per episode."""
    task = find_task(plant)
    (distribution,) = resolve_distributions(task, RolloutOptions(**options), faults, None).values()
    policy = policy or task.teachers.create_teacher(task.teachers.names[0], TeacherOptions(), True)
    shield = HoldLastAction(NoShield(allow_invalid=True), task.actions)
    controller = Controller(policy, shield, create_feature_extractor(task, template))
    episodes = []
    for batch_seeds in batched(seeds, task.environment.max_batch_size, strict=False):
        configs = [distribution.sample_config(seed, None, "") for seed in batch_seeds]
        batch = [SimpleNamespace(config=config, features=[], actions=[]) for config in configs]
        simulator = task.environment.create_simulator()
        for record in run_episodes(simulator, configs, controller):
            for row_index, env_index in enumerate(record.batch.env_indices):
                features = {name: values[row_index] for name, values in record.batch.features.items()}
                batch[env_index].features.append(features)
                batch[env_index].actions.append(record.policy_output.action[row_index].tolist())
        for episode, result in zip(batch, simulator.get_episode_results(), strict=True):
            episode.result = result
        episodes += batch
    return episodes


def get_returns(episodes):
    return [episode.result["return"] for episode in episodes]


def run_plain_loop(env, get_teacher, seeds=range(4)):
    """Return each episode's return. `get_teacher` is called once per episode, and gives a function."""
    returns = []
    for seed in seeds:
        teacher = get_teacher()
        np.random.seed(seed)
        observation, _ = env.reset(seed=seed)
        returns.append(0.0)
        done = False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(teacher(observation))
            returns[-1] += float(reward)
            done = terminated or truncated
    return returns


class IntegralController:
    def __init__(self):
        self.integral = 0.0

    def act(self, observation):
        self.integral += 0.02 * float(observation[0])
        return select_force([float(observation[0]) + self.integral, float(observation[1])])

    __call__ = act


class ResettingController(IntegralController):
    def __init__(self):
        super().__init__()
        self.generator = (index for index in range(1))  # cannot be copied or pickled

    def reset(self):
        self.integral = 0.0


def share_teacher(teacher):
    return lambda: teacher
