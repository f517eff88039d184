"""Numeric features as the columns of one matrix."""

from collections.abc import Iterator, Mapping

from lunar_pilot.core.records import Floats


class FeatureTable(Mapping[str, Floats]):
    """A `FeatureMap` that a student reads as a whole. For one episode, that is several times faster than by name.

    Attributes:
        column_indices: The column of each feature. Pass the same object at each step: readers cache by its identity.
        matrix: C-contiguous, shape (batch_size, column_count).
    """

    __slots__ = ("column_indices", "matrix")

    def __init__(self, column_indices: Mapping[str, int], matrix: Floats) -> None:
        self.column_indices = column_indices
        self.matrix = matrix

    def __getitem__(self, name: str) -> Floats:
        return self.matrix[:, self.column_indices[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self.column_indices)

    def __len__(self) -> int:
        return len(self.column_indices)
