"""Compares the features of an exported history with those that a controller computes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.episode import EpisodeContext, EpisodeRngs, make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.prompts.history_buffer import HistoryReplay
from lunar_pilot.prompts.template import Template
from lunar_pilot.students.export.verification import TOLERANCE, Verification

EPISODE_COUNT = 2
STEP_COUNT = 500  # in each episode, which is more than any lag and delay


@dataclass(frozen=True)
class SampleEpisodes:
    inputs: NDArray[np.float32]  # shape (episode_count, step_count, input_count)
    actions: NDArray[np.float32]  # executed after those inputs, shape (episode_count, step_count, part_count)

    @property
    def previous_actions(self) -> NDArray[np.float32]:
        """The action that led to each step's inputs. That of an episode's first step must not matter."""
        return np.roll(self.actions, 1, axis=1)


def sample_episodes(template: Template) -> SampleEpisodes:
    """Draw inputs of about 1 in size, whole delays, and random actions. The seed is fixed."""
    rng = make_rng("export", 1)
    inputs = rng.normal(size=(EPISODE_COUNT, STEP_COUNT, len(template.input_names)))
    for feature in template.history.values():
        if feature.delay_field:
            delays = np.linspace(0, feature.delay, EPISODE_COUNT).round()
            inputs[..., template.input_names.index(feature.delay_field)] = delays[:, None]
    env_indices = np.zeros(EPISODE_COUNT * STEP_COUNT, np.int64)
    actions = template.codec.sample_actions(EpisodeRngs("export", [EpisodeContext(0)]), env_indices)
    return SampleEpisodes(inputs.astype(np.float32), actions.reshape(EPISODE_COUNT, STEP_COUNT, -1).astype(np.float32))


def verify_features(template: Template, episodes: SampleEpisodes, features: NDArray[Any], runtime: str) -> Verification:
    """Raise InputError unless `features` are the controller's, to within `TOLERANCE` of each one's largest value.

    Args:
        template: The student's.
        episodes: From `sample_episodes`.
        features: The exported history's result, with the rows in order of episode and then step.
        runtime: The name of what produced `features`.
    """
    episode_indices, step_indices = np.divmod(np.arange(EPISODE_COUNT * STEP_COUNT), STEP_COUNT)
    columns = dict(zip(template.input_names, episodes.inputs.reshape(len(step_indices), -1).T, strict=True))
    actions = episodes.actions.reshape(len(step_indices), -1)
    replay = HistoryReplay(template.history, template.codec)
    columns |= replay.compute_features(columns, actions, episode_indices, step_indices)[0]
    expected = np.column_stack([columns[name] for name in template.feature_names])
    features = features.reshape(expected.shape)
    errors = np.abs(features - expected)
    is_match = errors <= TOLERANCE * np.abs(expected).max(axis=0)
    if not is_match.all():
        row, column = np.argwhere(~is_match)[0]
        raise InputError(
            f"the exported history, run by {runtime}, gives {template.feature_names[column]}={features[row, column]:g}"
            f" where the controller gives {expected[row, column]:g}, in step {step_indices[row]}"
        )
    return Verification(runtime=runtime, row_count=len(expected), max_error=float(errors.max()))
