"""Each algorithm's network size and settings. They were chosen on the validation seeds."""

import copy
from dataclasses import dataclass, field
from typing import Any

from lunar_pilot.baselines.rewards import RewardShaping

OFF_PAD_PENALTY = 60.0
MIN_VALIDATION_INTERVAL_FRACTION = 0.03  # of the default total_steps


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    total_steps: int
    learning_rate: float  # at the start. For CMA-ES, the initial step size.
    env_count: int  # parallel episodes. For CMA-ES, the episodes per candidate halfway through the run.
    network: dict[str, Any] = field(default_factory=dict)  # fields of NetworkConfig
    settings: dict[str, Any] = field(default_factory=dict)  # keyword arguments of Stable-Baselines3 or pycma
    shaping: RewardShaping = field(default=RewardShaping(OFF_PAD_PENALTY))
    validation_episodes: int = 100
    min_validation_interval: int = 0  # steps. Without it, validation would dominate a short run.
    success_weight: float = 100.0  # the validation score is the mean return plus this times the success rate

    def limit_to_one_env(self) -> Hyperparameters:
        """Return settings for one environment, with the same number of steps between updates.

        Validation is then only at the end, because its episodes would disturb the training episode.
        """
        interval_name = "train_freq" if "train_freq" in self.settings else "n_steps"
        settings = self.settings | {interval_name: self.settings[interval_name] * self.env_count}
        return copy.replace(self, env_count=1, settings=settings, min_validation_interval=self.total_steps)


_PPO_SETTINGS = {
    "n_steps": 128,
    "batch_size": 1024,
    "n_epochs": 4,
    "gamma": 0.998,
    "gae_lambda": 0.95,
    "ent_coef": 0.01,
}
_DQN_SETTINGS = {
    "buffer_size": 300_000,
    "learning_starts": 5000,
    "batch_size": 128,
    "gamma": 0.99,
    "n_steps": 5,
    "advantage_coefficient": 0.5,
    "repeat_probability": 0.006,
    "train_freq": 1,
    "gradient_steps": 2,
    "target_update_interval": 200,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.01,
}
LANDER_HYPERPARAMETERS = {
    "gtrxl": Hyperparameters(
        total_steps=6_000_000,
        learning_rate=2e-3,
        env_count=128,
        network={"width": 32, "blocks": 2, "window": 8},
        settings=_PPO_SETTINGS | {"n_steps": 64, "vf_coef": 2},
    ),
    "ppo": Hyperparameters(
        total_steps=2_500_000, learning_rate=3e-3, env_count=64, network={"width": 128}, settings=_PPO_SETTINGS
    ),
    "dqn": Hyperparameters(
        total_steps=300_000,
        learning_rate=1e-3,
        env_count=8,
        network={"width": 256},
        settings=_DQN_SETTINGS,
        shaping=RewardShaping(off_pad_penalty=30, step_penalty=0.5, failure_penalty=30),
    ),
    "linear": Hyperparameters(
        total_steps=20_000_000,
        learning_rate=0.5,
        env_count=20,
        settings={"popsize": 24},
        shaping=RewardShaping(OFF_PAD_PENALTY, step_penalty=0.1),
        validation_episodes=300,
    ),
}
PUBLISHED_GTRXL = Hyperparameters(
    total_steps=5_000_000,
    learning_rate=3e-4,
    env_count=16,
    network={"width": 128, "blocks": 3, "window": 32},
    settings=_PPO_SETTINGS | {"batch_size": 512, "gamma": 0.99},
)
PIXEL_GTRXL = Hyperparameters(
    total_steps=1_000_000,
    learning_rate=1e-3,
    env_count=64,
    network={"width": 64, "blocks": 2, "window": 3},
    settings=_PPO_SETTINGS | {"n_steps": 64, "batch_size": 512, "gamma": 0.995, "vf_coef": 2},
    validation_episodes=16,
)

# A user's plant has unknown units. So observations and returns are normalized, the reward is not shaped, and the
# success rate decides between checkpoints before the return does.
_PLANT_FIELDS: dict[str, Any] = {"shaping": RewardShaping(), "validation_episodes": 30, "success_weight": 1e9}
PLANT_HYPERPARAMETERS = {
    "ppo": Hyperparameters(
        total_steps=250_000,
        learning_rate=3e-3,
        env_count=32,
        network={"width": 64, "normalized": True},
        settings=_PPO_SETTINGS | {"batch_size": 512, "n_epochs": 10, "gamma": 0.98, "ent_coef": 0.003},
        **_PLANT_FIELDS,
    ),
    "dqn": Hyperparameters(
        total_steps=150_000,
        learning_rate=1e-3,
        env_count=16,
        network={"width": 128, "normalized": True},
        settings=_DQN_SETTINGS | {"gamma": 0.98, "n_steps": 3},
        **_PLANT_FIELDS,
    ),
}


def get_hyperparameters(
    algorithm: str, *, is_user_plant: bool, preset: str, pixels: bool, **overrides: Any
) -> Hyperparameters:
    """Return the defaults for these options, with the fields in `overrides` replaced unless they are None."""
    if preset == "published":
        defaults = PUBLISHED_GTRXL
    elif pixels:
        defaults = PIXEL_GTRXL
    else:
        defaults = (PLANT_HYPERPARAMETERS if is_user_plant else LANDER_HYPERPARAMETERS)[algorithm]
    return copy.replace(
        defaults,
        min_validation_interval=round(MIN_VALIDATION_INTERVAL_FRACTION * defaults.total_steps),
        **{name: value for name, value in overrides.items() if value is not None},
    )
