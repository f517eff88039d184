"""Reading a Minari dataset that is on this machine."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import spaces

from lunar_pilot.core.errors import InputError, require_extra
from lunar_pilot.data.logs.schema import ActionPart, ContinuousPart, DiscretePart
from lunar_pilot.data.logs.table import LogTable
from lunar_pilot.data.records import to_list_array

METADATA_FILE = "metadata.json"
DATASET_ID_PATTERN = re.compile(r"[\w-][\w/-]*-v\d+")
MAX_OBSERVATION_SIZE = 1024  # numbers; anything larger is an image


def find_minari_directory(source: str) -> Path | None:
    """Return the `data` directory of the Minari dataset that `source` names by path or by id, or None."""
    path = Path(source)
    if not path.exists() and DATASET_ID_PATTERN.fullmatch(source):
        with require_extra("minari"):
            from minari.storage import get_dataset_path
        path = get_dataset_path(source)
        if not path.is_dir():
            raise InputError(f"there is no log or local Minari dataset called {source}: run `minari download {source}`")
    for directory in (path / "data", path):
        metadata_path = directory / METADATA_FILE
        if metadata_path.is_file() and b'"minari_version"' in metadata_path.read_bytes():
            return directory
    return None


def _concatenate_episodes(episode_values: list[Any], step_counts: list[int]) -> pa.Array:
    """Join the episodes' samples of one space. The observation after an episode's last action is left out."""
    first = episode_values[0]
    if isinstance(first, dict | tuple):
        keys = list(first) if isinstance(first, dict) else range(len(first))
        members = [_concatenate_episodes([values[key] for values in episode_values], step_counts) for key in keys]
        return pa.StructArray.from_arrays(members, [key if isinstance(key, str) else f"obs_{key}" for key in keys])
    samples = np.concatenate([values[:count] for values, count in zip(episode_values, step_counts, strict=True)])
    samples = samples.reshape(len(samples), -1)
    return pa.array(samples[:, 0]) if samples.shape[1] == 1 else to_list_array(samples)


def _describe_actions(space: spaces.Space[Any]) -> tuple[ActionPart, ...]:
    """Return the parts of an action space, or none if they have to be inferred from the samples."""
    if isinstance(space, spaces.Discrete):
        return (DiscretePart("action", tuple(map(str, range(space.start, space.start + space.n)))),)
    if isinstance(space, spaces.MultiDiscrete):
        ranges = map(range, space.start.ravel(), (space.start + space.nvec).ravel(), strict=True)
        return tuple(DiscretePart(f"action_{index}", tuple(map(str, values))) for index, values in enumerate(ranges))
    if isinstance(space, spaces.Box) and space.is_bounded():
        bounds = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
        return tuple(ContinuousPart(f"action_{index}", "", low, high) for index, (low, high) in enumerate(bounds))
    return ()


def _count_numbers(space: spaces.Space[Any]) -> int:
    return spaces.flatdim(space) if space.is_np_flattenable and not isinstance(space, spaces.Discrete) else 1


def read_minari(directory: Path) -> LogTable:
    """Read the dataset in `directory` as the columns `episode`, `observation` (or its keys) and `action`."""
    with require_extra("minari"):
        import h5py  # noqa: F401  # Minari imports it only when it opens a file.
        from minari import MinariDataset
        from minari.dataset.minari_storage import MinariStorage
    try:
        # Without stored spaces, Minari would import and run the environment that the metadata names.
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(directory).keys():
            raise ValueError(f"{METADATA_FILE} has no observation_space or action_space")
        dataset = MinariDataset(directory)
        if (size := _count_numbers(dataset.observation_space)) > MAX_OBSERVATION_SIZE:
            raise ValueError(f"an observation has {size:,} numbers, and the limit is {MAX_OBSERVATION_SIZE:,}")
        episodes = [episode for episode in dataset.iterate_episodes() if len(episode)]
    except (ValueError, KeyError, OSError, AssertionError, pa.ArrowException) as error:
        raise InputError(f"can't read the Minari dataset {directory}: {error}") from None
    step_counts = [len(episode) for episode in episodes]
    table = LogTable(directory, np.arange(sum(step_counts)) + 1, "row")
    if episodes:
        table.action_parts = _describe_actions(dataset.action_space)
        table.add_column("episode", pa.array(np.repeat(np.arange(len(episodes)), step_counts)))
        observations = [episode.observations for episode in episodes]
        table.add_column("observation", _concatenate_episodes(observations, step_counts))
        table.add_column("action", _concatenate_episodes([episode.actions for episode in episodes], step_counts))
    return table
