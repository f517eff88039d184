"""`demo`: the whole pipeline, on one page."""

import shutil
from functools import partial
from operator import call
from pathlib import Path
from typing import Any

from lunar_pilot.core.progress import log_info
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.data.checkpoints import read_training_log
from lunar_pilot.data.dataset import open_dataset
from lunar_pilot.data.files import read_json
from lunar_pilot.pipeline.demo_plan import DemoPlan, plan_demo
from lunar_pilot.pipeline.option_groups import TrainingOptions
from lunar_pilot.pipeline.options import DemoOptions
from lunar_pilot.pipeline.outputs import WORK_SUBDIRECTORY, define_stage, open_output_directory, run_stage_if_missing
from lunar_pilot.pipeline.report.page import write_evaluation_page
from lunar_pilot.pipeline.stages.compare import compare
from lunar_pilot.pipeline.stages.dagger import dagger
from lunar_pilot.pipeline.stages.finetune import finetune
from lunar_pilot.pipeline.stages.generate import generate
from lunar_pilot.pipeline.stages.shield_eval import shield_eval
from lunar_pilot.pipeline.stages.train_reader import train_reader
from lunar_pilot.pipeline.trainer import TrainingContext
from lunar_pilot.runtime.loading import load_controller
from lunar_pilot.students import bases
from lunar_pilot.students.backend import BackendName, load_backend
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.task import Task

MAX_ROUNDS = 8  # of DAgger, if the student neither matches the teacher nor stops improving before
BASELINE_SUBDIRECTORY = "mlp"


def _import_backend(backend: BackendName) -> None:
    load_backend(backend)


def _compile_kernels(task_name: str, policy_name: str, **options: Any) -> None:
    """Take one step, which leaves the kernels in the disk cache."""
    task = find_task(task_name)
    distribution = task.scenarios.find_distribution(None, None)
    config = distribution.sample_config(0, distribution.pads[0], "")
    controller = load_controller(policy_name, task, **options)
    next(run_episodes(task.environment.create_simulator(), [config], controller))


def _get_options(options: DemoOptions, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names}


def _train_student(
    task: Task, options: DemoOptions, base: str, directory: Path, dataset: Path, plan: DemoPlan | None = None
) -> Path:
    """Run `finetune` and `dagger` in `directory`. Returns the best checkpoint."""
    training = _get_options(options, "seed", "backend", "device")
    if plan:
        training["extra_data"] = str(directory / BASELINE_SUBDIRECTORY / "dagger")
    finetune_options = task.defaults.get_demo_options("finetune", base) | training
    cloned = run_stage_if_missing(finetune, directory / "cloned", dataset, base=base, **finetune_options)
    dagger_options = task.defaults.get_demo_options("dagger", base) | training | (plan.dagger_options if plan else {})
    dagger_options |= _get_options(options, "task", "workers", "ray")
    rounds = run_stage_if_missing(
        dagger, directory / "dagger", cloned, data=dataset, max_rounds=MAX_ROUNDS, **dagger_options
    )
    if task.is_user_defined and task.instructions and directory.name != BASELINE_SUBDIRECTORY:
        log_info("train-reader: the student learns to read instructions, from the plant's sample wordings.")
        reader_options = _get_options(options, "task", "seed")
        return run_stage_if_missing(train_reader, directory / "checkpoint", rounds / "checkpoint", **reader_options)
    return Path(shutil.copytree(rounds / "checkpoint", directory / "checkpoint", dirs_exist_ok=True))


def _train_students(
    task: Task, options: DemoOptions, base: bases.Base, directory: Path, dataset: Path
) -> dict[str, Path]:
    """Train the student, and the mlp if it is needed for its data or as a baseline. Returns their checkpoints."""
    plan = None
    if base.source:
        context = TrainingContext(TrainingOptions(**_get_options(options, "backend", "device")), base.source)
        plan = plan_demo(task, base, open_dataset(dataset), context, directory / WORK_SUBDIRECTORY)
        log_info(plan.estimate)
    baselines = {}
    if plan or (task.is_user_defined and base.name != "mlp"):
        log_info("finetune and dagger: the numeric baseline, an MLP, learns; the teacher labels the states it visits.")
        baselines["mlp"] = _train_student(task, options, "mlp", directory / BASELINE_SUBDIRECTORY, dataset)
    if plan:
        log_info(f"finetune and dagger: {base.name} learns from all those states, and runs the validation episodes.")
    else:
        log_info(f"finetune and dagger: {base.name} learns from scratch, and the teacher labels the states it visits.")
    base_option = str(options.base) if plan else base.name
    return {"student": _train_student(task, options, base_option, directory, dataset, plan), **baselines}


@define_stage(DemoOptions)
def demo(options: DemoOptions) -> Path:
    task = find_task(options.task)
    is_own_plant = task.is_user_defined
    rollout_options = _get_options(options, "task", "workers", "ray")
    evaluation_options = rollout_options | _get_options(options, "backend", "device") | {"shield": "off"}
    base = bases.resolve_base(str(options.base))
    fingerprints = {"task": task.fingerprint, "base": base.compute_fingerprint()}

    with open_output_directory(options, fingerprints, [Path(options.base)]) as directory:
        if not is_own_plant:  # a user's own model is compiled anew in each process
            log_info("Loading the libraries, and compiling the kernels.")
            # This process takes the first job and a worker the second, so the import usually happens here.
            jobs = [
                partial(_compile_kernels, task.name, "mpc", shield="off"),
                partial(_compile_kernels, task.name, "backup", shield="recover", teacher="backup"),
                partial(_import_backend, options.backend),
                partial(_compile_kernels, task.name, "nano", shield="off"),
            ]
            list(WorkerPool(options.workers).map(call, jobs, call))

        log_info("generate: the teacher labels its own episodes.")
        generate_options = task.defaults.get_demo_options("generate", base.name) | rollout_options
        dataset = run_stage_if_missing(generate, directory / "dataset", seed=options.seed, **generate_options)
        checkpoints = _train_students(task, options, base, directory, dataset)
        student = checkpoints["student"]

        comparison = None
        if is_own_plant:
            policies = checkpoints | {"teacher": task.teachers.names[0]}
            log_info(f"compare: {', '.join(policies)} run the same new episodes.")
            run_stage_if_missing(compare, directory / "comparison", policies, sweep=0, **evaluation_options)
            comparison = read_json(directory / "comparison/report.json")

        log_info("shield-eval: the student runs new episodes alone.")
        evaluation_options |= task.defaults.get_demo_options("shield-eval", base.name)
        if base.source:
            evaluation_options["context"] = 0  # those episodes would nearly double the time
        evaluation = run_stage_if_missing(shield_eval, directory / "evaluation", student, **evaluation_options)
        report = read_json(shutil.copyfile(evaluation / "report.json", directory / "report.json"))
        training_log = read_training_log(student)
        write_evaluation_page(evaluation, report, task, training_log, output_directory=directory, comparison=comparison)
    return Path(options.out)
