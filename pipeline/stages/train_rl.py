"""`train-rl`: a policy learned from rewards, as a baseline for the students."""

from contextlib import closing, nullcontext
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from lunar_pilot.baselines.checkpoint import NetworkConfig, PolicyInterface, RlMetadata, RlProvenance
from lunar_pilot.baselines.hyperparameters import get_hyperparameters
from lunar_pilot.baselines.networks import Network
from lunar_pilot.baselines.policy import RlPolicy
from lunar_pilot.baselines.training import TrainingRun, ValidationResult, run_training
from lunar_pilot.core.controller import Controller
from lunar_pilot.core.errors import InputError, require_extra
from lunar_pilot.core.jit import limit_to_one_thread
from lunar_pilot.core.progress import log_info
from lunar_pilot.core.rollout import run_episodes
from lunar_pilot.data.checkpoints import METADATA_FILE, TRAINING_LOG_FILE, WEIGHTS_FILE
from lunar_pilot.data.files import write_json
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.options import TrainRlOptions
from lunar_pilot.pipeline.outputs import WORK_SUBDIRECTORY, define_stage, format_command_line, open_output_directory
from lunar_pilot.pipeline.report import plots
from lunar_pilot.pipeline.report.page import write_page
from lunar_pilot.runtime.compatibility import describe_actions
from lunar_pilot.shield.rules import NoShield
from lunar_pilot.students.backends.torch.devices import select_device
from lunar_pilot.tasks.registry import find_task
from lunar_pilot.tasks.task import RlTaskConfig, Task

_ALGORITHM_REQUIREMENTS = {
    "gtrxl": "is for the task gym",
    "linear": "is for the task gym",
    "dqn": "needs a Discrete action space, or a list of `actions`",
}


def _get_rl_config(task: Task, options: TrainRlOptions) -> RlTaskConfig:
    """Return the task's RL configuration, or raise InputError if `options` do not apply to it."""
    if task.rl is None:
        raise InputError(f"train-rl does not support the task {task.name}")
    if options.algorithm not in task.rl.algorithms:
        raise InputError(
            f"{options.algorithm} {_ALGORITHM_REQUIREMENTS[options.algorithm]}, and doesn't train on the task"
            f" {task.name}: use {' or '.join(task.rl.algorithms)}"
        )
    if options.algorithm != "gtrxl" and (options.pixels or options.preset != "small"):
        raise InputError(f"--pixels and --preset are for gtrxl, not {options.algorithm}")
    return task.rl


def _describe_interface(task: Task) -> PolicyInterface | None:
    if not (task.rl and task.rl.field_units):
        return None
    return PolicyInterface(fields=tuple(task.rl.field_units.items()), actions=tuple(describe_actions(task.actions)))


def _evaluate_network(
    task: Task, episode_set: episodes.EpisodeSet, config: NetworkConfig, network: Network
) -> ValidationResult:
    assert task.rl
    controller = Controller(RlPolicy(network, config, task.rl.preprocess_observations), NoShield(), None)
    configs = episode_set.sample_configs(slice(None))
    results = []
    for batch_configs in batched(configs, 1 if task.rl.is_sequential() else len(configs), strict=True):
        simulator = task.environment.create_simulator()
        for _ in run_episodes(simulator, batch_configs, controller):
            pass
        results += simulator.get_episode_results()
    returns = [result["return"] for result in results]
    return ValidationResult(
        success_rate=float(np.mean([result["on_target"] for result in results])),
        mean_return=None if None in returns else float(np.mean(returns)),
    )


def _write_outputs(directory: Path, metadata: RlMetadata, run: TrainingRun, episode_count: int) -> None:
    (directory / WEIGHTS_FILE).write_bytes(run.best_weights)
    write_json(directory / METADATA_FILE, metadata.to_json_dict())
    write_json(directory / TRAINING_LOG_FILE, {"curve": run.curve})
    best_step = metadata.provenance.kept
    images = {
        "returns": plots.render_plot(plots.plot_training_returns, run.curve, best_step),
        "passes": plots.render_plot(plots.plot_validation_successes, run.curve, best_step),
    }
    write_page(
        directory / "report.html", "learning", card=metadata, kept=run.best_point, flights=episode_count, images=images
    )


@define_stage(TrainRlOptions)
def train_rl(options: TrainRlOptions) -> Path:
    task = find_task(options.task)
    rl_config = _get_rl_config(task, options)
    distributions = episodes.resolve_distributions(task, options, "random", None)
    with require_extra("rl"):
        from lunar_pilot.baselines.trainers import create_trainer

    hyperparameters = get_hyperparameters(
        options.algorithm,
        is_user_plant=rl_config.field_units is not None,
        preset=options.preset,
        pixels=options.pixels,
        total_steps=options.steps,
        learning_rate=options.learning_rate,
        validation_episodes=options.validation_flights,
    )
    if rl_config.is_sequential():
        hyperparameters = hyperparameters.limit_to_one_env()
    create_env = partial(
        rl_config.create_env, list(distributions.values()), **({"pixels": True} if options.pixels else {})
    )
    with closing(create_env()) as env:
        feature_count = env.observation_space.shape[0]
    config = NetworkConfig.from_codec(
        task.actions, features=feature_count, pixels=options.pixels, **hyperparameters.network
    )
    # For a small network, dispatching to a GPU or to other threads takes longer than the computation.
    is_small_network = not options.pixels and options.preset == "small"
    device = select_device("cpu" if is_small_network and options.device == "auto" else options.device)
    create_new_trainer = partial(
        create_trainer,
        options.algorithm,
        create_env,
        config,
        hyperparameters,
        seed=options.seed,
        first_episode_seed=episodes.get_first_training_seed(options.seed),
        device=device,
    )
    episode_count = hyperparameters.validation_episodes
    validation_set = episodes.build_training_set(distributions, episodes.VALIDATION_SEEDS, episode_count)
    evaluate = partial(_evaluate_network, task, validation_set, config)
    input_fingerprints = {"conditions": episodes.compute_fingerprint(task, distributions)}

    with open_output_directory(options, input_fingerprints, episodes.list_source_files(options)) as directory:
        log_info(f"Training {options.algorithm} from scratch for {hyperparameters.total_steps:,} steps, on {device}.")
        state_path = directory / WORK_SUBDIRECTORY / "state"
        with limit_to_one_thread() if is_small_network else nullcontext():
            run = run_training(
                create_new_trainer, create_env, hyperparameters, evaluate, state_path, options.save_every
            )
        provenance = RlProvenance(
            commands=(format_command_line(options),),
            steps=run.trainer.step_count,
            seconds=run.seconds,
            kept=int(run.best_point["step"]),
        )
        metadata = RlMetadata(
            kind=options.algorithm,
            task=task.name,
            shape=config,
            provenance=provenance,
            interface=_describe_interface(task),
        )
        _write_outputs(directory, metadata, run, episode_count)

    mean_return = run.best_point.get("validation_return")
    log_info(
        f"Kept step {provenance.kept:,}: it {task.environment.success_label}"
        f" {run.best_point['validation_landed']:.1%} of {episode_count} validation flights"
        + ("." if mean_return is None else f", with a mean return of {mean_return:.4g}.")
    )
    return Path(options.out)
