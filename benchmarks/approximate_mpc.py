"""The reactor's student beside do-mpc's own approximate MPC: closed-loop cost, and the time to obtain each.

Usage: python benchmarks/approximate_mpc.py [SAMPLE_COUNT ...]

do-mpc samples the box of states that the teacher visits, and trains its default network with its own trainer.
"""

import contextlib
import runpy
import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch
from common import RUNS_DIRECTORY, get_task_file, print_table
from plants import evaluate_alone, list_policies, measure_demo

from lunar_pilot.data.dataset import open_dataset
from lunar_pilot.data.records import get_column
from lunar_pilot.data.runs import open_run

EXAMPLE_NAME = "reactor"
SAMPLE_COUNTS = (1000, 3000, 10_000)
MAX_EPOCH_COUNT = 3000  # its scheduler stops earlier, once the validation loss no longer falls
BATCH_SIZE = 200
BOX_PADDING = 0.1  # fraction of each state's visited range that is added at both ends


def train_approximate_mpc(states: Any, sample_count: int, directory: str) -> Any:
    """Sample and train with do-mpc. `states`, shape (row_count, 5), set the box that it samples and scales by."""
    example = runpy.run_path(get_task_file(EXAMPLE_NAME))
    library = example["do_mpc"].approximateMPC
    mpc = example["build_mpc"]()
    padding = BOX_PADDING * np.ptp(states, axis=0) * (1, 1, 1, 1, 0)
    low = (states.min(axis=0) - padding)[:, None]
    high = (states.max(axis=0) + padding)[:, None]
    np.random.seed(0)
    torch.manual_seed(0)

    sampler = library.AMPCSampler(mpc)
    # Closed-loop sampling of single steps is its open-loop sampling, which fails when the solver reports its time.
    vars(sampler.settings).update(closed_loop_flag=True, trajectory_length=1, n_samples=sample_count, lbx=low, ubx=high)
    vars(sampler.settings).update(dataset_name=EXAMPLE_NAME, data_dir=directory)
    sampler.setup()
    sampler.default_sampling()

    network = library.ApproxMPC(mpc)
    vars(network.settings).update(device="cpu", lbx=torch.tensor(low), ubx=torch.tensor(high))
    network.setup()
    trainer = library.Trainer(network)
    vars(trainer.settings).update(dataset_name=EXAMPLE_NAME, data_dir=directory, results_dir=directory)
    vars(trainer.settings).update(n_epochs=MAX_EPOCH_COUNT, batch_size=BATCH_SIZE, scheduler_flag=True)
    trainer.scheduler_settings.patience = 50
    trainer.setup()
    trainer.default_training()
    return network


def main(sample_counts: list[int]) -> None:
    seconds = {"Student": measure_demo(EXAMPLE_NAME).student_cpu_seconds}
    runs = {label: evaluate_alone(EXAMPLE_NAME, label, policy) for label, policy in list_policies(EXAMPLE_NAME).items()}
    # The box comes from the training data, as the student's ranges do.
    dataset = open_dataset(RUNS_DIRECTORY / EXAMPLE_NAME / "dataset")
    tables = (table.select(["fields"]).flatten() for table in dataset.iter_tables("train"))
    states = np.vstack([np.column_stack([get_column(table, name) for name in table.column_names]) for table in tables])
    for sample_count in sample_counts:
        label = f"do-mpc, {sample_count} samples"
        start_time = time.process_time()
        with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(None):
            network = train_approximate_mpc(states, sample_count, directory)
        seconds[label] = time.process_time() - start_time

        def compute_action(observation: Any, network: Any = network) -> Any:
            return network.make_step(observation[:, None]).ravel()

        runs[label] = evaluate_alone(EXAMPLE_NAME, f"approximate-{sample_count}", compute_action)

    totals = {label: open_run(directory).report["total"] for label, directory in runs.items()}
    rows = [
        (
            label,
            f"{seconds[label]:.0f} s" if label in seconds else "",
            f"{total['mean_return'] / totals['Teacher']['mean_return']:.4f}",
            f"{total['landed']}/{total['flights']}",
            total["violations"],
        )
        for label, total in totals.items()
    ]
    print_table(("Policy", "CPU time to obtain", "Cost, relative to the teacher's", "Successes", "Violations"), rows)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or list(SAMPLE_COUNTS))
