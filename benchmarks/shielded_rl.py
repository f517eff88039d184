"""Stable-Baselines3's PPO, trained from scratch with and without `ShieldWrapper`.

Usage: python benchmarks/shielded_rl.py [cartpole] [quadrotor]
"""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from common import FIRST_HELD_OUT_SEED, get_task_file, print_table, run_selected_benchmarks
from stable_baselines3 import PPO
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from lunar_pilot.pipeline import Plant
from lunar_pilot.runtime import ShieldWrapper
from lunar_pilot.tasks.plant.loading import load_plant
from lunar_pilot.worlds.episodes import TRAINING_SEED_RANGE

ENV_COUNT = 16
EVALUATION_EPISODE_COUNT = 100
FAULT_PROBABILITY = 0.8
LAST_FAULT_STEP = 60
PPO_SETTINGS: dict[str, Any] = {
    "n_steps": 256,
    "batch_size": 512,
    "gamma": 0.98,
    "learning_rate": LinearSchedule(2e-3, 5e-5, 1.0),
    "policy_kwargs": {"log_std_init": -1.5},
    "device": "cpu",
    "seed": 0,
}


class FaultInjector(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Weakens one actuator at a random step, within the plant's declared bound, and counts unsafe episodes."""

    def __init__(self, plant: Plant, counts: Counter[str]) -> None:
        super().__init__(gymnasium.make(plant.env) if isinstance(plant.env, str) else plant.env())
        self._plant: Any = plant
        self._faults: list[Any] = list(plant.fault.values()) if isinstance(plant.fault, Mapping) else [plant.fault]
        self._counts = counts

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        for apply_fault in self._faults:
            apply_fault(self.env, 1.0)
        rng = self.np_random
        self._steps_until_fault = rng.integers(LAST_FAULT_STEP) if rng.random() < FAULT_PROBABILITY else -1
        self._has_violated = False
        self._counts["episodes"] += 1
        return result

    def step(self, action: Any) -> Any:
        if self._steps_until_fault == 0:
            apply_fault = self._faults[self.np_random.integers(len(self._faults))]
            apply_fault(self.env, self.np_random.uniform(self._plant.worst, 1))
        self._steps_until_fault -= 1
        result = self.env.step(action)
        margin = self._plant.safe(result[0])
        is_safe = bool(margin) if isinstance(margin, bool | np.bool_) else margin >= 0
        if not (is_safe or self._has_violated):
            self._has_violated = True
            self._counts["violations"] += 1
        return result


def create_env(plant: Plant, is_shielded: bool, counts: Counter[str]) -> gymnasium.Env[Any, Any]:
    env: gymnasium.Env[Any, Any] = FaultInjector(plant, counts)
    if is_shielded:
        env = ShieldWrapper(env, plant)
    if isinstance(env.action_space, gymnasium.spaces.Box):
        env = gymnasium.wrappers.RescaleAction(env, np.float64(-1), np.float64(1))
    return env


def evaluate_model(model: PPO, normalizer: VecNormalize, plant: Plant, is_shielded: bool) -> tuple[float, int, float]:
    """Return the mean return, the number of unsafe episodes, and the veto rate, on held-out seeds."""
    counts: Counter[str] = Counter()
    envs = [create_env(plant, is_shielded, counts) for _ in range(EVALUATION_EPISODE_COUNT)]
    observations = {env: env.reset(seed=seed)[0] for seed, env in enumerate(envs, FIRST_HELD_OUT_SEED)}
    total_reward = 0.0
    while observations:
        actions, _ = model.predict(normalizer.normalize_obs(np.array(list(observations.values()))), deterministic=True)
        for env, action in zip(list(observations), actions, strict=True):
            observations[env], reward, terminated, truncated, info = env.step(action)
            total_reward += float(reward)
            counts.update(steps=1, vetoes=info.get("vetoed", False))
            if terminated or truncated:
                del observations[env]
    return total_reward / len(envs), counts["violations"], counts["vetoes"] / counts["steps"]


def compare_training(example_name: str, total_steps: int) -> None:
    torch.set_num_threads(1)
    plant, _ = load_plant(get_task_file(example_name))
    rows = []
    for is_shielded in (False, True):
        counts: Counter[str] = Counter()
        vec_env = DummyVecEnv([partial(create_env, plant, is_shielded, counts)] * ENV_COUNT)
        normalizer = VecNormalize(vec_env, gamma=PPO_SETTINGS["gamma"])
        model = PPO("MlpPolicy", normalizer, **PPO_SETTINGS)
        vec_env.seed(TRAINING_SEED_RANGE[0])
        model.learn(total_steps)
        mean_return, violation_count, veto_rate = evaluate_model(model, normalizer, plant, is_shielded)
        rows.append(
            (
                f"`{example_name}`",
                f"{model.num_timesteps:,}",
                "Yes" if is_shielded else "No",
                f"{counts['violations']:,}/{counts['episodes']:,}",
                f"{mean_return:.1f}",
                f"{violation_count}/{EVALUATION_EPISODE_COUNT}",
                f"{veto_rate:.1%}" if is_shielded else "",
            )
        )
    headings = ("Plant", "Steps", "Shield", "Unsafe training episodes", "Final return", "Final unsafe", "Final vetoes")
    print_table(headings, rows)


def train_cartpole() -> None:
    compare_training("cartpole", total_steps=100_000)


def train_quadrotor() -> None:
    compare_training("quadrotor", total_steps=250_000)


if __name__ == "__main__":
    run_selected_benchmarks(train_cartpole, train_quadrotor)
