"""A dataset in the JSON Lines that `laya.train` reads."""

import json
from pathlib import Path

import numpy as np

from lunar_pilot.data.dataset import Dataset
from lunar_pilot.data.files import write_atomically
from lunar_pilot.data.records import get_column


def write_jsonl(dataset: Dataset, split: str, path: Path) -> None:
    """Write one `split` to `path`. `gold` uses each option's exact name: Laya makes any other key a uniform target."""
    template = dataset.manifest.template
    codec = template.codec
    questions = template.get_laya_questions()
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        for table in dataset.iter_tables(split, ["prompt", "labels", "teacher"]):
            # The one question of continuous actions lists the first actuator's levels first.
            option_indices = np.column_stack(codec.get_option_indices(get_column(table, "teacher"))).tolist()
            rows = zip(table["prompt"].to_pylist(), table["labels"].to_pylist(), option_indices, strict=True)
            for prompt, labels, indices in rows:
                gold = {}
                expected = {}
                for (name, question), index in zip(questions.items(), indices, strict=False):
                    gold[name] = {"probabilities": dict(zip(question["criteria"], labels[name], strict=True))}
                    expected[name] = question["criteria"][index]
                row = {"state": prompt, "questions": questions, "gold": gold, "expected": expected}
                file.write(json.dumps(row) + "\n")
