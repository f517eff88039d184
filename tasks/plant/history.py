"""Chooses the history that a plant's default template shows, from recorded transitions and with no model."""

import math
import re
from typing import NamedTuple

import numpy as np

from lunar_pilot.core.records import Floats
from lunar_pilot.prompts.history import HistoryFeature, define_recent_history, list_part_names
from lunar_pilot.tasks.plant.validation import ValidatedPlant
from lunar_pilot.teachers.plant.spec import TransitionSamples

MIN_SAMPLES_PER_COEFFICIENT = 5
MIN_SIGNIFICANCE = 30.0  # the F statistic above which a fault counts as affecting a field
TARGET_SIGNAL_TO_NOISE = 6.0  # the worst fault's effect, in standard deviations of an average
MAX_INFERRED_WINDOW = 32  # samples
MIN_CONTINUOUS_WINDOW = 3  # samples. A shorter average adds too little to the last step.
MAX_RESPONSE_COUNT = 6  # each is one more token in every prompt


class FaultEffect(NamedTuple):
    """How a fault shows in the change of one field."""

    clarity: float  # the worst fault's effect, as a fraction of the change's standard deviation
    field_index: int
    window: int  # the number of samples that average the noise out


def _fit_residual_variances(regressors: Floats, changes: Floats) -> tuple[Floats, Floats]:
    """Return least-squares coefficients, shape (regressor_count, field_count), and each field's residual variance."""
    coefficients: Floats = np.linalg.lstsq(regressors, changes)[0].astype(float)
    return coefficients, np.mean((changes - regressors @ coefficients) ** 2, axis=0)


def _find_fault_effects(
    plant: ValidatedPlant, states: Floats, inputs: Floats, strengths: Floats, changes: Floats
) -> list[list[FaultEffect]]:
    """Regress each field's change on the state, the inputs, and the part of the inputs that each fault removes.

    Args:
        plant: Gives the worst strengths and the sensor noise.
        states: Shape (sample_count, field_count).
        inputs: Shape (sample_count, input_count).
        strengths: Shape (sample_count, fault_count).
        changes: Shape (sample_count, field_count).
    Returns:
        For each fault, its significant effects, with the clearest first.
    """
    sample_count, input_count = inputs.shape
    common_regressors = np.column_stack([np.ones(sample_count), states - states.mean(axis=0), inputs])
    losses = [inputs * (1 - fault_strengths[:, None]) for fault_strengths in strengths.T]
    regressors = np.hstack([*losses, common_regressors])
    if sample_count < MIN_SAMPLES_PER_COEFFICIENT * regressors.shape[1]:
        return []
    coefficients, residual_variances = _fit_residual_variances(regressors, changes)
    sensor_variances = 2 * plant.env_config.noise_std**2  # a change is the difference of two measurements
    total_variances = changes.var(axis=0) + sensor_variances
    # Exact dynamics leave only rounding errors, whose ratio means nothing.
    residual_variances += np.finfo(np.float32).eps * np.mean(changes**2, axis=0)

    effects = []
    for fault_index, worst in enumerate(plant.parameters.worst.values()):
        columns = slice(fault_index * input_count, (fault_index + 1) * input_count)
        reduced_variances = _fit_residual_variances(np.delete(regressors, columns, axis=1), changes)[1]
        explained = (reduced_variances - residual_variances) * sample_count / input_count
        signal_powers = np.mean(((1 - worst) * inputs @ coefficients[columns]) ** 2, axis=0)
        fault_effects = []
        for index in np.flatnonzero(explained > MIN_SIGNIFICANCE * residual_variances).tolist():
            noise_ratio = (residual_variances[index] + sensor_variances[index]) / signal_powers[index]
            # An exponential average over `window` samples divides the variance by 2 * window - 1.
            window = min(round((TARGET_SIGNAL_TO_NOISE**2 * noise_ratio + 1) / 2), MAX_INFERRED_WINDOW)
            clarity = math.sqrt(signal_powers[index] / total_variances[index])
            fault_effects.append(FaultEffect(clarity, index, max(1, window)))
        effects.append(sorted(fault_effects, reverse=True))
    return effects


def _define_discrete_responses(plant: ValidatedPlant, samples: TransitionSamples) -> dict[str, HistoryFeature]:
    """A step with the actuator off shows no fault, so keep what followed each action that a fault weakens."""
    field_names = list(plant.layout.units)
    candidates = []
    for action_index, action_name in enumerate(plant.codec.names):
        is_selected = samples.actions == action_index
        if not is_selected.any():
            continue
        states = samples.states[is_selected]
        strengths = samples.strengths[is_selected]
        changes = samples.next_states[is_selected] - states
        is_healthiest = strengths.min(axis=1) == strengths.min(axis=1).max()
        for effects in filter(None, _find_fault_effects(plant, states, np.ones((len(states), 1)), strengths, changes)):
            clarity, field_index, window = effects[0]
            feature = HistoryFeature(
                change=field_names[field_index],
                after=(action_name,),
                delay=plant.parameters.delay,
                window=window,
                initial=float(f"{changes[is_healthiest, field_index].mean():.3g}"),
            )
            suffix = re.sub(r"[\s;{}]+", "_", action_name.lower())
            candidates.append((clarity, f"{feature.change}_change_after_{suffix}", feature))
    candidates.sort(key=lambda candidate: -candidate[0])
    return dict(list({name: feature for _, name, feature in candidates}.items())[:MAX_RESPONSE_COUNT])


def _define_continuous_responses(plant: ValidatedPlant, samples: TransitionSamples) -> dict[str, HistoryFeature]:
    """Where noise hides a fault in one step, average the actions and their effects over the same window."""
    changes = samples.next_states - samples.states
    fault_effects = _find_fault_effects(plant, samples.states, samples.actions, samples.strengths, changes)
    # Telling several faults apart takes as many fields.
    effects = [effect for effects in fault_effects for effect in effects[: len(fault_effects)]]
    window = max((effect.window for effect in effects), default=1)
    if window < MIN_CONTINUOUS_WINDOW:
        return {}
    field_names = list(plant.layout.units)
    affected_names = dict.fromkeys(field_names[effect.field_index] for effect in effects)
    lag = 1 + plant.parameters.delay
    return {
        **{
            f"mean_{name}": HistoryFeature(action=name, lag=lag, window=window) for name in list_part_names(plant.codec)
        },
        **{f"mean_{name}_change": HistoryFeature(change=name, window=window) for name in affected_names},
    }


def define_plant_history(plant: ValidatedPlant, samples: TransitionSamples | None) -> dict[str, HistoryFeature]:
    """Define the history features of the default template of `plant`.

    Args:
        plant: Its `history_steps` and delay give the recent steps.
        samples: Transitions with faults, which show what else to keep. None keeps only the recent steps.
    """
    measured_names = [name for name in plant.layout.units if name not in plant.setpoints]
    history = define_recent_history(measured_names, plant.codec, plant.history_steps, plant.parameters.delay)
    if samples and plant.codec.is_discrete:
        history |= _define_discrete_responses(plant, samples)
    elif samples and plant.codec.is_continuous:
        history |= _define_continuous_responses(plant, samples)
    return {name: feature for name, feature in history.items() if name not in plant.feature_units}
