"""A direct implementation of the published LunarLander-v3 protocol, as an independent check of recorded episodes.

It runs one environment at a time, because it applies faults to Gymnasium's module constants.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from unittest import mock

import gymnasium
import numpy as np
from gymnasium.envs.box2d import lunar_lander

FAULT_STEP = 100


@dataclass(frozen=True)
class ReferenceResult:
    passed: bool  # the published check, which uses Gymnasium's leg flags
    rested: bool  # the same check, using Box2D's contacts
    episode_return: float
    observations: list[list[float]]  # one before each step


def reset_off_pad(env: gymnasium.Env, seed: int) -> np.ndarray:
    env.reset(seed=seed)
    base_env = env.unwrapped
    rng = base_env.np_random
    offset, tilt = ((1 if rng.random() < 0.5 else -1) * rng.uniform(0.4 * limit, limit) for limit in (6.0, 0.5))
    origin = complex(*base_env.lander.position)
    for body in (base_env.lander, *base_env.legs):
        position = origin + offset + (complex(*body.position) - origin) * complex(math.cos(tilt), math.sin(tilt))
        body.position = (position.real, position.imag)
        body.angle += tilt
    return base_env.step(0)[0]


def replay_actions(
    actions: Iterable[int], seed: int, strength: float, power_name: str = "MAIN_ENGINE_POWER"
) -> ReferenceResult:
    """Execute `actions` until the episode ends. From FAULT_STEP on, the constant `power_name` is scaled."""
    env = gymnasium.make("LunarLander-v3")
    observation = reset_off_pad(env, seed)
    rated_power = getattr(lunar_lander, power_name)
    remaining_actions = iter(actions)
    observations = []
    episode_return = 0.0
    terminated = truncated = False
    while not (terminated or truncated):
        power = rated_power * (strength if len(observations) >= FAULT_STEP else 1)
        observations.append(observation.tolist())
        with mock.patch.object(lunar_lander, power_name, power):
            observation, reward, terminated, truncated, _ = env.step(next(remaining_actions))
        episode_return += float(reward)

    base_env = env.unwrapped
    center = base_env.lander.position.x + 0.6 * math.sin(base_env.lander.angle)
    reach = abs(2 / 3 * math.cos(base_env.lander.angle))
    is_on_pad = base_env.helipad_x1 <= center - reach and center + reach <= base_env.helipad_x2
    is_settled = is_on_pad and not (truncated or base_env.game_over or base_env.lander.awake)
    has_flags = all(leg.ground_contact for leg in base_env.legs)
    has_contacts = all(any(edge.contact.touching for edge in leg.contacts) for leg in base_env.legs)
    return ReferenceResult(is_settled and has_flags, is_settled and has_contacts, episode_return, observations)
