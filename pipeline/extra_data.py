"""The datasets of `--extra-data`, which lets one student train on the states that another one collected."""

from pathlib import Path

from lunar_pilot.core.errors import InputError
from lunar_pilot.data.dataset import Dataset, open_dataset

ROUND_DATASET_PATTERN = "round-*/dataset"


def open_extra_datasets(names: str | None, main_dataset: Dataset) -> list[Dataset]:
    """Open each dataset in `names`, or raise InputError if one is not for the task of `main_dataset`.

    Args:
        names: Directories or Hub ids, with commas between. An output of `dagger` stands for its rounds' datasets.
        main_dataset: The one that gives the task and the template.
    """
    if not names:
        return []
    datasets: list[Dataset] = []
    for name in [names] if Path(names).is_dir() else names.split(","):  # a directory's name may hold a comma
        round_directories = sorted(Path(name).glob(ROUND_DATASET_PATTERN))
        datasets += map(open_dataset, round_directories or [Path(name)])
    expected = main_dataset.manifest
    for dataset in datasets:
        actual = dataset.manifest
        if (actual.task, actual.codec) != (expected.task, expected.codec) or actual.fields != expected.fields:
            raise InputError(
                f"--extra-data {dataset.directory} has another task, or other actions or fields,"
                f" than {main_dataset.directory}"
            )
    return datasets
