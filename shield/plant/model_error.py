"""Measures how far a user's `step` is from their environment."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.records import Floats
from lunar_pilot.teachers.plant.model import PlantModel
from lunar_pilot.teachers.plant.spec import TransitionSamples

DRIFT_WINDOW_STEPS = 4


@dataclass(frozen=True)
class ModelError:
    """The error of one-step predictions inside the safe set. Each array has shape (field_count,), in the field's unit.

    Attributes:
        field_names: The state's entries.
        sample_count: The number of transitions measured.
        max_errors: The largest absolute error.
        max_drifts: The largest absolute mean error over DRIFT_WINDOW_STEPS consecutive steps.
        relative_errors: The RMS error divided by the field's RMS change in one step. It has no unit.
    """

    field_names: tuple[str, ...]
    sample_count: int
    max_errors: Floats
    max_drifts: Floats
    relative_errors: Floats

    def describe_field(self, field: int) -> str:
        """Return a phrase such as "vx: up to 0.02 per step (RMS 3% of its change)"."""
        relative_error = self.relative_errors[field]
        return (
            f"{self.field_names[field]}: up to {self.max_errors[field]:.2g} per step"
            f" (RMS {relative_error:.1%} of its change)"
        )


def measure_model_error(model: PlantModel, samples: TransitionSamples) -> ModelError:
    """Compare `step`, given the true strengths, with the environment's transitions.

    A transition counts if it starts in the safe set and either the model or the environment ends there.

    Raises:
        InputError: No transition counts, or `step` fails on one.
    """
    predicted = model.predict_states(samples.states, samples.actions, samples.strengths)
    ends_safe = (model.compute_margins(samples.next_states) >= 0) | (model.compute_margins(predicted) >= 0)
    is_counted = (model.compute_margins(samples.states) >= 0) & ends_safe
    if not is_counted.any():
        raise InputError(
            f"`safe` rejects every state that the environment reached, such as {samples.states[0].tolist()}"
        )
    has_failed = is_counted & np.isnan(predicted[:, 0])
    if has_failed.any():
        row = has_failed.argmax()
        raise InputError(
            f"`step` raised an exception or returned a value that is not finite for the state"
            f" {samples.states[row].tolist()} and the action {samples.actions[row].tolist()}"
        )
    errors = (samples.next_states - predicted)[is_counted]
    changes = (samples.next_states - samples.states)[is_counted]
    error_norms = np.linalg.norm(errors, axis=0)
    max_errors = np.abs(errors).max(axis=0)

    step_indices = samples.step_indices[is_counted]
    span = DRIFT_WINDOW_STEPS - 1
    is_consecutive = step_indices[span:] - step_indices[: max(len(step_indices) - span, 0)] == span
    max_drifts = max_errors
    if is_consecutive.any():
        window_means = sliding_window_view(errors, DRIFT_WINDOW_STEPS, axis=0).mean(axis=2)
        max_drifts = np.abs(window_means[is_consecutive]).max(axis=0)
    change_norms = np.linalg.norm(changes, axis=0)
    relative_errors = error_norms / np.where(change_norms > 0, change_norms, np.maximum(error_norms, 1e-300))
    return ModelError(model.spec.field_names, len(errors), max_errors, max_drifts, relative_errors)
