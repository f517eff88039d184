"""Scoring DAgger's rounds on the validation episodes, and deciding when to stop."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pydantic import Field

from lunar_pilot.core.actions import is_valid
from lunar_pilot.core.validation import Record
from lunar_pilot.data.records import get_column, get_optional_column
from lunar_pilot.pipeline.collection import RolloutShards
from lunar_pilot.students.calibration import refit_temperature
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.tasks.task import Task

PLATEAU_ROUNDS = 2  # consecutive rounds that do not improve on the best, after which training stops
# A student that fails one episode in nine passes 9 episodes a third of the time. So few also need a low regret.
MIN_CONCLUSIVE_EPISODE_COUNT = 30
MAX_MATCHING_VETO_RATE = 0.25


class EpisodeScore(Record, frozen=True):
    """The outcome of the validation episodes, with no shield."""

    flights: int
    landed: int
    mean_return: float | None = Field(default=None, exclude_if=lambda value: value is None)  # if rounds rank by it

    def format_summary(self, success_label: str) -> str:
        mean_return = "" if self.mean_return is None else f", mean return {self.mean_return:.5g}"
        return f"{success_label} {self.landed}/{self.flights}{mean_return}"


class RoundScore(EpisodeScore, frozen=True):
    round: int
    margin: float = 0.0
    # The fraction of steps that a cost shield at `margin`, or else `disagree`, would veto.
    veto_rate: float | None = None
    temperature: float  # calibrates the student on the states that it visits itself

    @property
    def rank(self) -> tuple[float, ...]:
        return self.landed, self.mean_return or 0.0, -(self.veto_rate or 0.0)


def score_episodes(task: Task, shards: RolloutShards) -> EpisodeScore:
    outcomes = shards.read_outcomes()
    is_ranked_by_return = task.defaults.return_tolerance is not None
    return EpisodeScore(
        flights=len(outcomes),
        landed=int(get_column(outcomes, "landed").sum()),
        mean_return=float(get_column(outcomes, "return").mean()) if is_ranked_by_return else None,
    )


def score_round(task: Task, checkpoint: Checkpoint, round_index: int, shards: RolloutShards) -> RoundScore:
    """Score the student `checkpoint` from `shards`, its validation episodes with the teacher's labels.

    Continuous actions need no labels: their rounds are ranked by return, and have no temperature to calibrate.
    """
    if task.actions.is_continuous:
        episode_score = score_episodes(task, shards)
        return RoundScore(**dict(episode_score), round=round_index, temperature=checkpoint.model.temperature)
    steps = pa.concat_tables(shards.iter_step_tables(["teacher", "proposed", "regret", "probabilities"]))
    steps = steps.filter(is_valid(get_column(steps, "teacher")))
    teacher_actions = get_column(steps, "teacher")
    if (regrets := get_optional_column(steps, "regret")) is None:
        is_vetoed = task.actions.actions_differ(get_column(steps, "proposed"), teacher_actions)
    else:
        is_vetoed = regrets > task.teachers.near_tie
    probabilities = get_column(steps, "probabilities")
    codec = checkpoint.metadata.template.codec
    return RoundScore(
        **dict(score_episodes(task, shards)),
        round=round_index,
        margin=0.0 if regrets is None else task.teachers.near_tie,
        veto_rate=float(np.mean(is_vetoed)),
        temperature=refit_temperature(probabilities, teacher_actions, codec, checkpoint.model.temperature),
    )


def select_best_round(scores: Sequence[RoundScore]) -> RoundScore:
    return max(scores, key=lambda score: score.rank)


def _is_inconclusive(score: RoundScore) -> bool:
    """Return whether the episodes are few, and a cost shield would veto many of the student's actions in them."""
    has_high_regret = score.margin > 0 and (score.veto_rate or 0.0) > MAX_MATCHING_VETO_RATE
    return score.flights < MIN_CONCLUSIVE_EPISODE_COUNT and has_high_regret


def matches_teacher(student: RoundScore, teacher: EpisodeScore, return_tolerance: float | None) -> bool:
    """Return whether `student` succeeds as often as `teacher`, with a return that is lower by at most that fraction."""
    if _is_inconclusive(student):
        return False
    if student.mean_return is None or teacher.mean_return is None or return_tolerance is None:
        return student.landed >= teacher.landed
    min_return = teacher.mean_return - return_tolerance * abs(teacher.mean_return)
    return student.landed >= teacher.landed and student.mean_return >= min_return


def has_plateaued(scores: Sequence[RoundScore]) -> bool:
    return scores[-1].round - select_best_round(scores).round >= PLATEAU_ROUNDS
