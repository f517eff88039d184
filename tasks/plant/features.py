"""The features that a plant offers to prompts: its fields and the estimated strengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lunar_pilot.core.feature_table import FeatureTable
from lunar_pilot.core.interfaces import FeatureExtractor
from lunar_pilot.core.records import FeatureMap, ObservationBatch, Transition
from lunar_pilot.teachers.plant.estimator import PlantEstimator
from lunar_pilot.teachers.plant.model import PlantModel

PERCENT = 100.0


@dataclass(frozen=True)
class FeatureNames:
    fields: tuple[str, ...]
    strengths: tuple[str, ...]  # in percent; empty without an estimator


class PlantFeatureExtractor(FeatureExtractor):
    def __init__(self, names: FeatureNames, model: PlantModel | None) -> None:
        self._estimator = PlantEstimator(model) if model and names.strengths else None
        column_names = names.fields + (names.strengths if self._estimator else ())
        self._column_indices = {name: index for index, name in enumerate(column_names)}

    def reset(self, contexts: Sequence[Any]) -> None:
        if self._estimator:
            self._estimator.reset(contexts)

    def extract_features(self, batch: ObservationBatch) -> FeatureMap:
        matrix = self._estimator.estimate_state(batch, PERCENT) if self._estimator else batch.observation
        return FeatureTable(self._column_indices, matrix)

    def observe_transition(self, transition: Transition) -> None:
        if self._estimator:
            self._estimator.observe_transition(transition)
