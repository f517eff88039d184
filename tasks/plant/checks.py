"""The parts of `lunar-pilot check` that apply only to a user's plant."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from lunar_pilot.core.episode import Fault
from lunar_pilot.shield.plant.design import SUFFICIENT_COVERAGE
from lunar_pilot.shield.plant.model_error import measure_model_error
from lunar_pilot.tasks.plant.policies import HeldRandomPolicy
from lunar_pilot.tasks.plant.survey import PlantSurvey
from lunar_pilot.tasks.plant.validation import ValidatedPlant
from lunar_pilot.tasks.task import Finding

MAX_RELATIVE_MODEL_ERROR = 0.25  # RMS one-step error, as a fraction of the field's RMS change in one step
FAULT_PROBE_STEPS = 50


def _check_environment(plant: ValidatedPlant, survey: PlantSurvey) -> Iterator[Finding]:
    traits = survey.traits
    seeding = "one seed gives one start"
    if traits.uses_global_rng:
        seeding += "; the environment draws from a global generator, which is seeded for each episode"
    if not traits.is_deterministic:
        seeding += "; its steps are random in a way that the seed does not fix"
    yield Finding("seeding", traits.seeding_problem or seeding, traits.seeding_problem is not None)

    shortest, longest = min(survey.nominal_step_counts), max(survey.nominal_step_counts)
    lengths = f"{shortest}" if shortest == longest else f"{shortest} to {longest}"
    text = f"{lengths} steps of {plant.parameters.period:g} s"
    if longest == survey.max_steps and not plant.parameters.max_episode_steps:
        text += ", where they are cut off: wrap the environment in TimeLimit for another length"
    if survey.is_sequential:
        owner = "environment" if traits.is_sequential else "teacher"
        text += f"; they run one at a time, because they share the {owner}'s state"
    yield Finding("episodes", text)


def _check_faults(plant: ValidatedPlant, survey: PlantSurvey) -> Iterator[Finding]:
    (config,) = survey.sample_configs(1, is_nominal=True)

    def run_episode(*faults: Fault) -> list[float]:
        configs = [config.model_copy(update={"faults": faults})]
        max_steps = min(FAULT_PROBE_STEPS, survey.max_steps)
        (episode,) = survey.run_policy(
            HeldRandomPolicy(plant.codec), configs, max_steps, stops_when_unsafe=True
        ).episodes
        return [*episode.state, episode.episode_return]

    for part in plant.faults:
        worst = plant.parameters.worst[part]
        name = f"the fault {part}" if plant.has_named_faults else "`fault`"
        if worst < 1 and run_episode(Fault(part=part, strength=worst, at=0)) == run_episode():
            text = f"{name} at x{worst:g} changes nothing: if the environment is wrapped, change env.unwrapped"
            yield Finding("faults", text, is_problem=True)
        else:
            yield Finding("faults", f"{name} is applied, down to x{worst:g}")


def _check_model(plant: ValidatedPlant, survey: PlantSurvey) -> Iterator[Finding]:
    if plant.model is None:
        return
    error = measure_model_error(plant.model, survey.transition_samples)
    wrong_fields = np.flatnonzero(error.relative_errors > MAX_RELATIVE_MODEL_ERROR).tolist()
    for field_index in wrong_fields:
        yield Finding("model", f"`step` is wrong in {error.describe_field(field_index)}", is_problem=True)
    if not wrong_fields:
        largest = error.describe_field(int(error.relative_errors.argmax()))
        yield Finding("model", f"over {error.sample_count:,} transitions, the largest error of `step` is in {largest}")


def _check_shield(plant: ValidatedPlant, survey: PlantSurvey) -> Iterator[Finding]:
    if plant.model and plant.definition.safe:
        design = survey.shield_designer.get_design()
        yield Finding("shield", design.format_summary(), is_problem=design.initial_coverage < SUFFICIENT_COVERAGE)


def list_plant_checks(plant: ValidatedPlant, survey: PlantSurvey) -> dict[str, Callable[[], Iterator[Finding]]]:
    """Return the checks by topic."""
    checks = {
        "environment": _check_environment,
        "faults": _check_faults,
        "model": _check_model,
        "shield": _check_shield,
    }
    return {topic: partial(check, plant, survey) for topic, check in checks.items()}
