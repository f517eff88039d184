"""The bundled students, and `rl-finetune`. Usage: python benchmarks/rl_finetune.py [gym] [arcade] [vetoes] [plant]"""

from pathlib import Path
from typing import Any

from common import (
    RUNS_DIRECTORY,
    evaluate_policy,
    format_landing_count,
    get_held_out_seeds,
    get_task_file,
    print_table,
    run_selected_benchmarks,
)

from lunar_pilot import pipeline
from lunar_pilot.pipeline.outputs import run_stage_if_missing

GYM_CONDITIONS: dict[str, dict[str, Any]] = {
    "No fault": {"faults": "1"},
    "x0.7 at 2 s": {"faults": "0.7"},
    "x0.7 at 0-1 s": {"faults": "0.7", "fault_at": "0-1"},
}
# The other scenarios add instructions, which `nano` does not read.
ARCADE_SCENARIOS = (
    "classic",
    "ridges",
    "random-maps",
    "anywhere",
    "gradual",
    "repeated",
    "weak-turn",
    "noise",
    "delay",
    "low-fuel",
    "random-anywhere",
    "orders",
)
SCENARIOS_WITH_ENGINE_FAULTS = ("gradual", "repeated")


def _format_calibration(report: dict[str, Any]) -> str:
    return f"{report['calibration']['expected_calibration_error']:.3f}" if report["calibration"] else ""


def evaluate_gym() -> None:
    rows = []
    for index, (label, options) in enumerate(GYM_CONDITIONS.items()):
        report = evaluate_policy(
            f"tuned-gym-{index}", "nano", task="gym", shield="off", seeds="100000-100999", **options
        )
        total = report["total"]
        failures = ", ".join(f"{count} {name}" for name, count in total["outcomes"].items() if name != "landed")
        means = (f"{total[key]:.1f}" for key in ("mean_return", "mean_fuel_used"))
        rows.append((label, format_landing_count(total), *means, _format_calibration(report), failures))
    print_table(("Condition", "Strict passes", "Mean return", "Fuel", "Calibration error", "Failures"), rows)


def evaluate_arcade() -> None:
    """`mpc` flies the first 300 of the student's episodes, which is enough for its mean fuel."""
    rows = []
    for scenario in ARCADE_SCENARIOS:
        options = {"scenario": scenario, "shield": "off"}
        if scenario not in SCENARIOS_WITH_ENGINE_FAULTS:
            options["faults"] = "random"
        report = evaluate_policy(f"tuned-{scenario}", "nano", seeds=get_held_out_seeds(1002), **options)
        student = report["total"]
        teacher = evaluate_policy(f"{scenario}-mpc", "mpc", seeds=get_held_out_seeds(300), **options)["total"]
        fuel_cells = [f"{total['mean_fuel_used']:.1f}" for total in (student, teacher)]
        saving = f"{1 - student['mean_fuel_used'] / teacher['mean_fuel_used']:.0%}"
        counts = map(format_landing_count, (student, teacher))
        rows.append((f"`{scenario}`", *counts, *fuel_cells, saving, _format_calibration(report)))
    print_table(("Scenario", "`nano`", "`mpc`", "Fuel, `nano`", "Fuel, `mpc`", "Saved", "Calibration error"), rows)


def measure_vetoes() -> None:
    """The fraction of decisions that `recover` vetoes on `arcade`, and the landings under it."""
    scenarios = "classic", "random-maps", "anywhere", "weak-turn", "noise", "delay"
    options = {"shield": "recover", "faults": "random", "seeds": get_held_out_seeds(90)}
    rows = []
    for policy in ("mpc", "nano"):
        totals = [
            evaluate_policy(f"vetoes-{policy}-{name}", policy, scenario=name, **options)["total"] for name in scenarios
        ]
        rows.append((f"`{policy}`", *(f"{total['veto_rate']:.2%}; {format_landing_count(total)}" for total in totals)))
    print_table(("Vetoed; landed", *(f"`{name}`" for name in scenarios)), rows)


def improve_plant() -> None:
    """Fine-tune an `mlp` with the default options, on a discrete plant and on a continuous one."""
    rows = []
    for name, faults in (("pendulum", "1"), ("quadrotor", "random")):
        task = get_task_file(name)
        directory = RUNS_DIRECTORY / f"tuned-{name}"
        dataset = run_stage_if_missing(pipeline.generate, directory / "data", task=task, flights=100)
        cloned = run_stage_if_missing(pipeline.finetune, directory / "cloned", dataset, base="mlp")
        tuned = run_stage_if_missing(pipeline.rl_finetune, directory / "tuned", cloned, task=task)
        options = {"task": task, "shield": "off", "seeds": "100000-100199", "faults": faults}
        pilots: list[str | Path] = ["teacher", cloned, tuned]
        totals = [
            evaluate_policy(f"tuned-{name}-{index}", pilot, **options)["total"] for index, pilot in enumerate(pilots)
        ]
        rows.append((f"`{name}`", *(f"{format_landing_count(total)}; {total['mean_return']:.1f}" for total in totals)))
    print_table(("Successes; mean return", "Teacher", "Cloned `mlp`", "Fine-tuned"), rows)


if __name__ == "__main__":
    run_selected_benchmarks(evaluate_gym, evaluate_arcade, measure_vetoes, improve_plant)
