"""Classifies a plant's fields by probing `step` and `safe`, so that a backup law regulates only what it must."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from lunar_pilot.core.records import Bools, Floats, Ints
from lunar_pilot.teachers.plant.model import PlantModel
from lunar_pilot.teachers.plant.spec import TransitionSamples

PROBE_COUNT = 64
PROBE_DISTANCES = (-100, -10, -3, -1, 1, 3, 10, 100)  # in units of a field's spread
MONOTONE_FRACTION = 0.98  # of the transitions in which a running field moves in its one direction
LIMIT_TOLERANCE = 1e-5  # in units of a field's spread
INFLUENCE_TOLERANCE = 1e-9  # in units of a field's spread


@dataclass(frozen=True)
class FieldRoles:
    """What each field does. Each array has one entry per field.

    Attributes:
        spreads: Twice the standard deviation in the samples, and never 0.
        is_constrained: Whether `safe` reads it.
        is_relevant: Whether it can affect `safe`, at once or through `step` or the user's `backup`.
        is_exogenous: Whether `step` returns it unchanged, as it does a setpoint.
        running_rates: The mean change per step of a field that moves one way only, such as a distance; else 0.
        limits: The low and high value at which `step` clamps it, or else the largest floats. Shape (2, field_count).
    """

    spreads: Floats
    is_constrained: Bools
    is_relevant: Bools
    is_exogenous: Bools
    running_rates: Floats
    limits: Floats


def _find_relevant_fields(is_relevant: Bools, influences: Bools) -> Bools:
    """Add the fields that influence a relevant one. `influences[i, j]` says whether i changes the next value of j."""
    for _ in range(len(is_relevant)):
        is_relevant = is_relevant | influences[:, is_relevant].any(axis=1)
    return is_relevant


def _find_limits(model: PlantModel, samples: TransitionSamples, rows: Ints, spreads: Floats) -> Floats:
    """A field has a limit if `step` maps all values far beyond it to that one, and the environment never passes it."""
    limits = np.outer([-1, 1], np.full(len(spreads), np.finfo(float).max))
    for field, (side, sign) in product(range(len(spreads)), enumerate((-1, 1))):
        states = samples.states[rows]
        states[:, field] += sign * max(PROBE_DISTANCES) * spreads[field]
        values = model.predict_states(states, samples.actions[rows], samples.strengths[rows])[:, field]
        overshoots = sign * (samples.next_states[:, field] - values[0])
        if (values == values[0]).all() and overshoots.max() <= LIMIT_TOLERANCE * spreads[field]:
            limits[side, field] = values[0]
    return limits


def classify_fields(model: PlantModel, samples: TransitionSamples, rng: np.random.Generator) -> FieldRoles:
    """Find each field's role from `samples`, which start in the safe set, and from perturbations of them."""
    field_count = samples.states.shape[1]
    spreads = np.maximum(2 * samples.states.std(axis=0), 1e-6 * (1 + np.abs(samples.states).max(axis=0)))
    predicted = model.predict_states(samples.states, samples.actions, samples.strengths)
    is_exogenous = np.asarray(((predicted == samples.states) | np.isnan(predicted)).all(axis=0))

    rows = rng.integers(len(samples.states), size=PROBE_COUNT)
    states = samples.states[rows]
    is_constrained = np.zeros(field_count, dtype=bool)
    is_read_by_backup = np.zeros(field_count, dtype=bool)
    influences = np.zeros((field_count, field_count), dtype=bool)
    for field in range(field_count):
        displacement = spreads[field] * np.eye(field_count)[field]
        probes = np.concatenate([states + distance * displacement for distance in PROBE_DISTANCES])
        is_constrained[field] = (model.compute_margins(probes) < 0).any()
        moved = model.predict_states(states + displacement, samples.actions[rows], samples.strengths[rows])
        influences[field] = (np.abs(moved - predicted[rows]) > INFLUENCE_TOLERANCE * spreads).any(axis=0)
        if model.spec.backup:
            is_read_by_backup[field] = (model.call_backup(states + displacement) != model.call_backup(states)).any()
    # A `safe` that no probe violates says nothing about which fields matter.
    is_relevant = _find_relevant_fields(is_constrained | is_read_by_backup | ~is_constrained.any(), influences)

    changes = samples.next_states - samples.states
    one_way_fraction = np.maximum((changes > 0).mean(axis=0), (changes < 0).mean(axis=0))
    is_running = (one_way_fraction >= MONOTONE_FRACTION) & ~is_exogenous
    return FieldRoles(
        spreads,
        is_constrained,
        is_relevant,
        is_exogenous,
        is_running * changes.mean(axis=0),
        _find_limits(model, samples, rows, spreads),
    )
