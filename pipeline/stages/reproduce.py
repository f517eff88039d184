"""`reproduce`: the published `arcade` table, evaluated again, with this project's policies beside it.

The published students were the 322M Laya. Here `nano`, trained from scratch in the same way, substitutes for it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lunar_pilot.core.progress import log_info
from lunar_pilot.data.files import read_json, write_json
from lunar_pilot.pipeline.options import ReproduceOptions
from lunar_pilot.pipeline.outputs import define_stage, format_command_line, open_output_directory, run_stage_if_missing
from lunar_pilot.pipeline.report.page import write_page
from lunar_pilot.pipeline.stages.dagger import dagger
from lunar_pilot.pipeline.stages.finetune import finetune
from lunar_pilot.pipeline.stages.generate import generate
from lunar_pilot.pipeline.stages.shield_eval import shield_eval

type StageOptions = Mapping[str, Any]  # keyword arguments of a stage


@dataclass(frozen=True)
class StudentRecipe:
    generate: StageOptions
    finetune: StageOptions
    dagger: StageOptions | None = None  # None for plain cloning


@dataclass(frozen=True)
class TableRow:
    label: str
    policy_name: str  # a key of STUDENT_RECIPES, or a name that `shield-eval` takes
    evaluation_options: StageOptions = field(default_factory=dict)
    published_result: str = ""  # landings at x1, x0.7 and x0.4, and vetoes, from mraad/lunar-mpc-laya


PUBLISHED_DATA = {"faults": "1,0.7,0.4", "explore": 0.0, "flights": 160}  # about the published 50,000 rows
PLAIN_CLONING = {"softness": 0.0, "optimizer": "adamw", "learning_rate": 2e-3, "steps": 600}
RUN_1_DATA = {**PUBLISHED_DATA, "teacher": "mpc-published", "template": "telemetry"}
RUN_2_DATA = {**PUBLISHED_DATA, "teacher": "mpc-switching", "template": "flown"}
STUDENT_RECIPES = {
    "hinted": StudentRecipe({"teacher": "mpc-published", "template": "hinted", "flights": 100}, {"steps": 200}),
    "run-1": StudentRecipe(RUN_1_DATA, PLAIN_CLONING),
    "run-2": StudentRecipe(RUN_2_DATA, PLAIN_CLONING),
    "run-2-dagger": StudentRecipe(
        {**RUN_2_DATA, "explore": 0.02, "flights": 300},
        {"steps": 1500, "softness": 0.02},
        {"rounds": 2, "flights": 300, "steps": 4000, "softness": 0.02, "margins": "0"},
    ),
    "telemetry": StudentRecipe(
        {"template": "telemetry", "flights": 150}, {"steps": 400}, {"rounds": 3, "flights": 120, "steps": 400}
    ),
}

COST_SHIELD = {"shield": "cost", "margin": 0.0}
TABLE = (
    TableRow("Feedback law", "feedback", {}, "30, 17, 0"),
    TableRow("MPC with a fixed model", "mpc-fixed", {}, "30, 30, 0"),
    TableRow("Adaptive MPC", "mpc-published", {}, "30, 30, 30"),
    TableRow("Student with the law's hints", "hinted", {"hint": "feedback"}, "30, 17, 0"),
    TableRow("Student with MPC's hints", "hinted", {}, "30, 30, 30"),
    TableRow("Student with MPC's hints, cost shield", "hinted", COST_SHIELD, "30, 30, 30; 0%"),
    TableRow("Run 1: plain cloning, alone", "run-1", {}, "0, 0, 0"),
    TableRow("Run 1, cost shield", "run-1", COST_SHIELD, "30, 30, 30; about 34%"),
    TableRow("Run 1, disagree shield", "run-1", {"shield": "disagree"}),
    TableRow("Run 2: plain cloning, alone", "run-2", {}, "0, 1, 0"),
    TableRow("Run 2, cost shield", "run-2", COST_SHIELD, "30, 30, 30; 13.6%"),
    TableRow("Repeating the last command, run 2's shield", "repeat", {**COST_SHIELD, "teacher": "mpc-switching"}),
    TableRow("Ours: run 2's teacher, prompt and shield", "run-2-dagger", COST_SHIELD),
    TableRow("Ours: cautious MPC", "mpc"),
    TableRow("Ours: telemetry prompt, alone", "telemetry"),
    TableRow("Ours: nano, alone", "nano"),
    TableRow("Ours: nano, recover shield", "nano", {"shield": "recover"}),
)


def _scale_effort(options: StageOptions, effort: float) -> StageOptions:
    return {**options, **{name: math.ceil(effort * options[name]) for name in ("flights", "steps") if name in options}}


def _train_student(name: str, directory: Path, effort: float) -> Path:
    """Follow the recipe `name` in `directory`, with its episode and step counts multiplied by `effort`."""
    recipe = STUDENT_RECIPES[name]
    dataset = run_stage_if_missing(generate, directory / f"{name}-data", **_scale_effort(recipe.generate, effort))
    finetune_options = _scale_effort(recipe.finetune, effort)
    cloned = run_stage_if_missing(finetune, directory / f"{name}-cloned", dataset, **finetune_options)
    if recipe.dagger is None:
        return cloned
    return run_stage_if_missing(dagger, directory / name, cloned, data=dataset, **_scale_effort(recipe.dagger, effort))


def _evaluate_row(row: TableRow, options: ReproduceOptions, directory: Path, run_name: str) -> dict[str, Any]:
    """Evaluate one policy in `directory / run_name`, and return its row of `report.json`."""
    policy: str | Path = row.policy_name
    if row.policy_name in STUDENT_RECIPES:
        policy = _train_student(row.policy_name, directory / "students", options.effort)
    evaluation_options = {"shield": "off", "context": 0, "seeds": options.seeds, **row.evaluation_options}
    evaluation_directory = run_stage_if_missing(shield_eval, directory / run_name, policy, **evaluation_options)
    report = read_json(evaluation_directory / "report.json")
    return {
        "label": row.label,
        "published": row.published_result,
        "shield": report["shield"],
        "landed_by_fault": [fault_row["landed"] for fault_row in report["rows"]],
        "page": f"{run_name}/report.html",
        **report["total"],
    }


@define_stage(ReproduceOptions)
def reproduce(options: ReproduceOptions) -> dict[str, Any]:
    with open_output_directory(options, {}) as directory:
        results = []
        for row_number, row in enumerate(TABLE, start=1):
            log_info(f"{row_number}/{len(TABLE)} {row.label}")
            results.append(_evaluate_row(row, options, directory, f"flights/{row_number:02}"))
        report = {"format": "lunar-pilot reproduction", "format_version": 1, "rows": results}
        write_json(directory / "report.json", report)
        write_page(directory / "report.html", "reproduce", rows=results, command=format_command_line(options))
    return report
