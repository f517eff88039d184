"""The options of `rl-finetune`."""

import dataclasses
import math
from typing import Annotated, ClassVar

from pydantic.dataclasses import dataclass

from lunar_pilot.core.validation import STRICT
from lunar_pilot.pipeline.option_groups import (
    ListOption,
    OptionalTask,
    OutputOptions,
    PathOption,
    PolicyReference,
    RolloutOptions,
    ShieldName,
    TrainingOptions,
    describe_option,
    validate_with,
)

MAX_ROUNDS = 40
MAX_PASSES = 10
MAX_FLIGHTS = 100_000


def parse_weights(text: str) -> list[float]:
    """Parse positive numbers with commas between, or raise ValueError."""
    try:
        weights = [float(part) for part in text.split(",")]
    except ValueError:
        weights = []
    if not weights or not all(0 < weight < math.inf for weight in weights):
        raise ValueError(f"give positive numbers with commas between, such as 8,1,1, not {text!r}")
    return weights


@dataclass(frozen=True, kw_only=True, config=STRICT)
class RlFinetuneOptions(TrainingOptions, RolloutOptions, OutputOptions):
    """Improve a student on the task's reward: run PPO on a numeric copy of it, and distil that copy back."""

    command: ClassVar[str] = "rl-finetune"
    checkpoint: PolicyReference = dataclasses.field(kw_only=False)
    task: OptionalTask = None
    actor: Annotated[
        PathOption | None,
        describe_option("An mlp student to start PPO from. Default: the checkpoint's own actor, or a clone of it."),
    ] = None
    env_steps: Annotated[
        int | None,
        describe_option("Steps of the environment for PPO, over all rounds. Default: the task's.", ge=0, le=10**11),
    ] = None
    rounds: Annotated[int, describe_option("Rounds of PPO, distillation and validation.", ge=1, le=MAX_ROUNDS)] = 2
    failure_penalty: Annotated[
        float | None,
        describe_option("Subtracted from a failed episode's reward. Default: 3 times a typical return.", ge=0, le=1e12),
    ] = None
    shield: Annotated[ShieldName, describe_option("The shield that PPO explores under. Default: off.")] = None
    veto_penalty: Annotated[
        float | None,
        describe_option("Subtracted at each vetoed step. Default: a typical step's reward.", ge=0, le=1e12),
    ] = None
    scenario_weights: Annotated[
        Annotated[ListOption, validate_with(parse_weights)] | None,
        describe_option("How often PPO draws each --scenario, such as 8,1,1. Default: equally."),
    ] = None
    ppo_flights: Annotated[
        int | None, describe_option("Episodes in one PPO iteration. Default: the task's.", ge=2, le=MAX_FLIGHTS)
    ] = None
    ppo_learning_rate: Annotated[
        float | None, describe_option("The actor's, at the start. Default: the task's.", gt=0, le=1)
    ] = None
    entropy: Annotated[
        float | None,
        describe_option("PPO's entropy bonus at the start, for discrete actions. Default: the task's.", ge=0, le=1),
    ] = None
    passes: Annotated[
        int, describe_option("DAgger passes that distil the actor in each round.", ge=1, le=MAX_PASSES)
    ] = 2
    flights: Annotated[
        int, describe_option("Episodes to collect for cloning, and in each pass.", ge=1, le=MAX_FLIGHTS)
    ] = 150
    validation_flights: Annotated[int, describe_option("Episodes that score each round.", ge=1, le=1000)] = 200
