"""A Stable-Baselines3 model as a teacher, with its observation statistics and its recurrent state."""

import inspect
from typing import Any

from lunar_pilot.core.errors import InputError


def is_sb3_model(value: Any) -> bool:
    """Return whether `value` is a Stable-Baselines3 algorithm, without importing that library."""
    return hasattr(type(value), "get_vec_normalize_env") and hasattr(type(value), "predict")


def get_normalizer(model: Any) -> Any:
    """Return the `VecNormalize` that is attached to `model`, or None."""
    return model.get_vec_normalize_env() if is_sb3_model(model) else None


def check_normalizer(model: Any) -> None:
    """Raise InputError if `model` was trained under `VecNormalize` and loaded without its statistics."""
    # An on-policy model saves this attribute, which it sets only under VecNormalize. An off-policy one always sets it.
    was_normalized = getattr(model, "_last_original_obs", None) is not None and not hasattr(model, "replay_buffer")
    if not was_normalized or get_normalizer(model) is not None:
        return
    raise InputError(
        "teacher: the model was trained under VecNormalize, and was loaded without those statistics: load it with"
        f" {type(model).__name__}.load(path, env=VecNormalize.load(statistics_path, vec_env))"
    )


class Sb3Teacher:
    """The greedy policy of a model that has `predict`, for one episode."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._normalizer = get_normalizer(model)
        self._takes_state = "state" in inspect.signature(model.predict).parameters
        self._recurrent_state = None

    def act(self, observation: Any) -> Any:
        if self._normalizer is not None:
            observation = self._normalizer.normalize_obs(observation)
        state_argument = {"state": self._recurrent_state} if self._takes_state else {}
        # One observation at a time, because the batch size can flip a near tie.
        action, self._recurrent_state = self._model.predict(observation, deterministic=True, **state_argument)
        return action
