"""The confidence of a fine-tuned text student, which is the probability that its answer is its actor's."""

from collections.abc import Iterator

import numpy as np

from lunar_pilot.core.records import Actions, Floats
from lunar_pilot.data.records import get_column, get_struct_columns
from lunar_pilot.pipeline.collection import RolloutShards
from lunar_pilot.pipeline.rl.actor import ActorNetwork
from lunar_pilot.students.calibration import ReliabilityHistogram, ReliabilitySummary, refit_temperature
from lunar_pilot.students.checkpoint import Checkpoint


def _iter_labelled_answers(actor: Checkpoint, shards: RolloutShards) -> Iterator[tuple[Floats, Actions]]:
    """Yield the student's recorded probabilities, with the action that `actor` selects from the same features."""
    network = ActorNetwork.from_checkpoint(actor)
    for steps in shards.iter_step_tables(["fields", "probabilities"]):
        actions = network.select_greedy_actions(network.compute_inputs(get_struct_columns(steps))).action
        yield get_column(steps, "probabilities"), actions


def fit_actor_temperature(student: Checkpoint, actor: Checkpoint, shards: RolloutShards) -> float:
    """Return the temperature that calibrates `student` against `actor`, on the student's episodes in `shards`."""
    probabilities, actions = map(np.concatenate, zip(*_iter_labelled_answers(actor, shards), strict=True))
    return refit_temperature(probabilities, actions, student.metadata.template.codec, student.model.temperature)


def measure_actor_calibration(actor: Checkpoint, shards: RolloutShards) -> ReliabilitySummary | None:
    """Return the reliability diagram of the student in `shards` against `actor`, or None for continuous actions."""
    codec = actor.metadata.template.codec
    if codec.is_continuous:
        return None
    histogram = ReliabilityHistogram()
    for probabilities, actions in _iter_labelled_answers(actor, shards):
        is_finite = np.isfinite(probabilities).all(axis=1)
        answers = codec.split_probabilities(probabilities[is_finite])
        histogram.add_answers(answers, codec.get_option_indices(actions[is_finite]))
    return histogram.compute_summary()
