"""Compares an exported model's actions with those of its checkpoint."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lunar_pilot.core.actions import ContinuousCodec
from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import ObservationBatch
from lunar_pilot.core.validation import Record
from lunar_pilot.prompts.render import build_slot_vocabulary
from lunar_pilot.prompts.template import Template
from lunar_pilot.students.pilot import Student

VERIFICATION_ROW_COUNT = 1000
# For a continuous action, a fraction of the actuator's half range. For a discrete one, the probability by which the
# checkpoint may prefer its own choice, because rounding decides near ties.
TOLERANCE = 1e-4


class Verification(Record, frozen=True):
    runtime: str  # what executed the exported model
    row_count: int
    max_error: float  # in the actuators' units; for discrete actions, the probability lost to a near tie


def sample_features(template: Template, row_count: int = VERIFICATION_ROW_COUNT) -> NDArray[np.float32]:
    """Draw each feature from its slot's values, including those beyond its range, and from its rounding boundaries.

    Returns:
        Shape (row_count, feature_count). The seed is fixed.
    """
    rng = make_rng("export", 0)
    columns = {}
    for slot in template.slots:
        if vocabulary := build_slot_vocabulary(slot):
            candidates = vocabulary.values if slot.choices else np.concatenate([vocabulary.values, vocabulary.edges])
            # Half of the rows are near the center, where a controller spends its time and does not saturate.
            center = candidates[np.argsort(np.abs(candidates - np.median(candidates)))[: len(candidates) // 10 + 2]]
            samples = [rng.choice(center, row_count // 2), rng.choice(candidates, row_count - row_count // 2)]
            if slot.choices or slot.field not in columns:
                columns[slot.field] = np.concatenate(samples)
    return np.column_stack([columns[name] for name in template.feature_names]).astype(np.float32)


def verify_actions(
    student: Student, features: NDArray[np.float32], actions: NDArray[Any], runtime: str
) -> Verification:
    """Raise InputError unless `actions` are those of `student`, to within `TOLERANCE`.

    Args:
        student: The checkpoint that was exported.
        features: Shape (row_count, feature_count).
        actions: The exported model's result for each row.
        runtime: The name of what produced `actions`.
    """
    codec = student.template.codec
    feature_map = dict(zip(student.template.feature_names, features.T.astype(np.float64), strict=True))
    expected = student.select_actions(ObservationBatch(np.arange(len(features)), features.astype(float), feature_map))
    actions = actions.reshape(expected.action.shape)
    if isinstance(codec, ContinuousCodec):
        errors = np.abs(actions - expected.action)
        is_match = errors <= TOLERANCE * (codec.high - codec.low) / 2
    else:
        assert expected.probabilities is not None
        # A discrete codec records one distribution over all actions, and a MultiDiscrete one has one for each part.
        groups = [expected.probabilities] if codec.is_discrete else codec.split_probabilities(expected.probabilities)
        chosen_probabilities = [
            np.where(np.arange(group.shape[1]) == choices[:, None], group, 0).sum(axis=1)
            for group, choices in zip(groups, actions.reshape(len(actions), -1).T, strict=True)
        ]
        errors = np.column_stack([group.max(axis=1) for group in groups]) - np.column_stack(chosen_probabilities)
        is_match = errors <= TOLERANCE
    if not is_match.all():
        row = int(is_match.all(axis=1).argmin())
        raise InputError(
            f"the exported model, run by {runtime}, gives action={actions[row].tolist()} where the checkpoint gives"
            f" {expected.action[row].tolist()}, for features={features[row].tolist()}"
        )
    return Verification(runtime=runtime, row_count=len(features), max_error=float(errors.max()))
