import re
from functools import cache

import numpy as np
import pytest
from history_utils import CODEC, compute_expected_value, sample_history_feature
from hypothesis import given, strategies

from lunar_pilot.core.actions import Actuator, ContinuousCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.feature_table import FeatureTable
from lunar_pilot.core.interfaces import FeatureExtractor
from lunar_pilot.core.records import ObservationBatch, Transition, split_columns
from lunar_pilot.prompts.history import HistoryFeature, define_recent_history, parse_history_name
from lunar_pilot.prompts.history_buffer import HistoryExtractor, HistoryReplay
from lunar_pilot.runtime.loading import create_feature_extractor
from lunar_pilot.tasks.registry import find_task, find_template

FIELD_NAMES = ("height", "speed", "delay")
EPISODE_LENGTHS = (14, 5, 9)
histories = strategies.lists(sample_history_feature(), min_size=1, max_size=3).map(
    lambda features: {f"feature_{index}": feature for index, feature in enumerate(features)}
)


class FieldExtractor(FeatureExtractor):
    def __init__(self, returns_table):
        self._column_indices = returns_table and {name: index for index, name in enumerate(FIELD_NAMES)}

    def extract_features(self, batch):
        if self._column_indices:
            return FeatureTable(self._column_indices, batch.observation)
        return split_columns(FIELD_NAMES, batch.observation)


@cache
def sample_episodes():
    """Return observations of shape (episode_count, step_count, 3), and actions. Episode N has a delay of N."""
    rng = np.random.default_rng(0)
    observations = rng.normal(size=(len(EPISODE_LENGTHS), max(EPISODE_LENGTHS), len(FIELD_NAMES)))
    observations[..., -1] = np.arange(len(EPISODE_LENGTHS))[:, None]
    return observations, rng.integers(len(CODEC.names), size=observations.shape[:2])


def compute_expected_row(history, episode_index, step_index):
    observations, actions = (values[episode_index] for values in sample_episodes())
    fields = split_columns(FIELD_NAMES, observations)
    return [compute_expected_value(feature, fields, actions, step_index) for feature in history.values()]


def replay_rows(history, rows, chunk_size):
    """`rows` holds an episode index and a step index for each row. Returns the values, and which are complete."""
    observations, actions = sample_episodes()
    replay = HistoryReplay(history, CODEC)
    results = []
    for start in range(0, len(rows), chunk_size):
        indices = tuple(np.array(rows[start : start + chunk_size]).T)
        results.append(
            replay.compute_features(split_columns(FIELD_NAMES, observations[indices]), actions[indices], *indices)
        )
    values = np.vstack([np.column_stack(list(features.values())) for features, _ in results])
    return values, np.concatenate([is_complete for _, is_complete in results])


@given(histories, strategies.booleans())
def test_the_extractor_follows_the_definition_in_each_episode_of_a_batch(history, returns_table):
    observations, actions = sample_episodes()
    extractor = HistoryExtractor(FieldExtractor(returns_table), history, CODEC)
    for _ in range(2):  # the second pass shows that reset clears the history
        extractor.reset(EPISODE_LENGTHS)
        for step_index in range(max(EPISODE_LENGTHS)):
            env_indices = np.flatnonzero(step_index < np.array(EPISODE_LENGTHS))
            batch = ObservationBatch(env_indices, observations[env_indices, step_index])
            extractor.extract_features(batch)  # a retried step must not be sampled twice
            features = extractor.extract_features(batch)
            expected = [compute_expected_row(history, env_index, step_index) for env_index in env_indices]
            np.testing.assert_allclose(np.column_stack([features[name] for name in history]), expected, atol=1e-12)
            extractor.observe_transition(Transition(env_indices, actions[env_indices, step_index], None, None))


@given(histories, strategies.integers(1, 30))
def test_a_replay_follows_the_definition_however_the_rows_are_split(history, chunk_size):
    rows = [(index, step_index) for index, length in enumerate(EPISODE_LENGTHS) for step_index in range(length)]
    values, is_complete = replay_rows(history, rows, chunk_size)
    np.testing.assert_allclose(values, [compute_expected_row(history, *row) for row in rows], atol=1e-12)
    assert is_complete.all()


def test_a_replay_marks_the_rows_that_sample_a_missing_step():
    history = {"change": HistoryFeature(change="speed", lag=2)}
    rows = [(0, 0), (0, 1), (0, 2), (0, 4), (0, 5), (0, 6), (1, 1), (1, 2), (1, 3)]
    values, is_complete = replay_rows(history, rows, 4)
    complete_rows = [(0, 0), (0, 1), (0, 2), (0, 6), (1, 3)]
    assert is_complete.tolist() == [row in complete_rows for row in rows]
    np.testing.assert_allclose(values[is_complete], [compute_expected_row(history, *row) for row in complete_rows])


def test_standard_names_define_themselves():
    codec = ContinuousCodec((Actuator(name="Flow", low=2, high=5),))
    assert define_recent_history(["level"], codec, step_count=2, delay=1) == {
        "previous_flow": HistoryFeature(action="flow", initial=2),
        "previous_2_flow": HistoryFeature(action="flow", lag=2, initial=2),
        "previous_3_flow": HistoryFeature(action="flow", lag=3, initial=2),
        "level_change": HistoryFeature(change="level"),
        "previous_level_change": HistoryFeature(change="level", lag=2),
    }
    assert parse_history_name("previous_4_level", ["level"], codec) == HistoryFeature(field="level", lag=4)
    for name in ("level_change", "previous_0_level", "previous_999_level", "previous_depth"):
        assert parse_history_name(name, ["level", "level_change"], codec) is None


def write_template(directory, history_table, field_name="braking"):
    path = directory / "mine.toml"
    path.write_text(f'slots = [{{field = "{field_name}", text = "it {{}}", range = [-1, 1]}}]\n{history_table}')
    return str(path)


def test_a_template_file_defines_history_by_table_or_by_standard_name(tmp_path):
    task = find_task("gym")
    template = find_template(task, write_template(tmp_path, '[history.Braking]\nchange = "VY"\nafter = ["Main"]'))
    assert template.history == {"braking": HistoryFeature(change="vy", after=("Main",))}
    assert template.input_names == ("vy",)
    other = find_template(task, write_template(tmp_path, '[history.braking]\nchange = "vx"'))
    assert not template.has_same_text(other)
    assert find_template(task, write_template(tmp_path, "", "spin_change")).input_names == ("spin",)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("braking = {window = 2}", "exactly one of field, change and action"),
        ('braking = {change = "speed"}', "unknown field in"),
        ('braking = {change = "vy", after = ["full"]}', "unknown action 'full': choose from coast, left, main, right"),
        ('braking = {field = "hint"}', "only the task's own fields"),
        ('braking = {change = "vy", lag = 0}', "lag = 0 is the current step"),
        ('braking = {change = "vy", window = 0}', "window: input should be greater than or equal to 1"),
        ('braking = {change = "vy", delay = 1}', "delay is for after"),
        ('braking = {change = "vy", steps = 1}', "steps: unknown key"),
        ('braking = {action = "main"}', "unknown action 'main': choose from action"),
        ('braking = {action = "action", window = 2}', "would average indices"),
        ('unused = {change = "vy"}', "history unused: no slot has it"),
        ('vy = {change = "vy"}', "history vy: the task has a field of that name"),
    ],
)
def test_an_invalid_history_table_is_refused_with_its_cause(tmp_path, table, message):
    with pytest.raises(InputError, match=re.escape(message)):
        find_template(find_task("gym"), write_template(tmp_path, f"[history]\n{table}"))


@pytest.mark.parametrize("task_name", ["arcade", "gym"])
def test_only_a_template_with_history_gets_the_extractor_and_it_reads_no_estimate(task_name):
    task = find_task(task_name)
    extractor = create_feature_extractor(task, find_template(task, "estimate"))
    assert type(extractor) is type(task.features.create_extractor())
    template = find_template(task, "history")
    assert isinstance(create_feature_extractor(task, template), HistoryExtractor)
    assert not {"engine", "steering", "wind", "hint"} & set(template.input_names)
