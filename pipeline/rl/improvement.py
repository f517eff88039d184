"""PPO's outer loop: choosing episodes, running them, updating, and saving the state that a run resumes from."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, TypedDict

import numpy as np

from lunar_pilot.baselines.resume import load_state, save_state
from lunar_pilot.core.controller import Controller
from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy, VectorSimulator
from lunar_pilot.core.jit import limit_to_one_thread
from lunar_pilot.core.progress import create_progress_bar
from lunar_pilot.core.workers import WorkerPool
from lunar_pilot.pipeline import episodes
from lunar_pilot.pipeline.rl.actor import ActorNetwork, SamplingActor
from lunar_pilot.pipeline.rl.networks import TrainableActor
from lunar_pilot.pipeline.rl.options import MAX_PASSES, MAX_ROUNDS, RlFinetuneOptions
from lunar_pilot.pipeline.rl.ppo import PpoConfig, PpoLearner, get_noise_scale
from lunar_pilot.pipeline.rl.trajectories import Trajectories, collect_trajectories
from lunar_pilot.prompts.template import Template
from lunar_pilot.students.checkpoint import Weights
from lunar_pilot.tasks.task import Task
from lunar_pilot.worlds.arcade.training import ArcadeTrainingSimulator
from lunar_pilot.worlds.gym.training import GymTrainingSimulator

WARMUP_ITERATIONS = 3
PPO_SEED_BLOCK = 1 + MAX_ROUNDS * MAX_PASSES  # the earlier blocks of seeds are for cloning and distillation
DEFAULT_PENALTY_FACTOR = 3.0  # times the first episodes' mean absolute return
REPLAY_FRACTION = 0.25  # the most of an iteration's episodes that repeat a failed start
MAX_REPLAYS = 4  # of one start, which may be impossible
MAX_REPLAY_QUEUE_LENGTH = 200


class RlSettings(NamedTuple):
    create_simulator: Callable[[], VectorSimulator] | None  # default: the task's, with the environment's own reward
    discount: float
    # The defaults of --env-steps, --ppo-flights, --ppo-learning-rate and --entropy.
    step_count: int
    episode_count: int = 64
    learning_rate: float = 3e-3
    entropy_weight: float = 0.003


PLANT_SETTINGS = RlSettings(None, 0.99, 500_000)
BUILT_IN_SETTINGS = {
    "arcade": RlSettings(ArcadeTrainingSimulator, 1.0, 4_000_000),
    "gym": RlSettings(GymTrainingSimulator, 1.0, 2_000_000, episode_count=128, learning_rate=8e-3, entropy_weight=0.02),
}


def resolve_rl_settings(task: Task, options: RlFinetuneOptions) -> RlSettings:
    """Return the settings of `task`, with those that `options` gives in place of their defaults."""
    settings = PLANT_SETTINGS if task.is_user_defined else BUILT_IN_SETTINGS[task.name]
    given: dict[str, Any] = {
        "step_count": options.env_steps,
        "episode_count": options.ppo_flights,
        "learning_rate": options.ppo_learning_rate,
        "entropy_weight": options.entropy,
    }
    return settings._replace(**{name: value for name, value in given.items() if value is not None})


class IterationRecord(TypedDict):
    """One point of the learning curve. It leaves out the replayed episodes."""

    step: int
    success_rate: float
    reward: float  # per episode, without the penalties
    veto_rate: float


@dataclass
class ImprovementState:
    actor: TrainableActor
    learner: PpoLearner | None = None  # created from the first iteration's episodes
    step_count: int = 0
    curve: list[IterationRecord] = field(default_factory=list)
    # Failed starts, each with the number of times that it has been replayed.
    replay_queue: deque[tuple[episodes.EpisodeSpec, int]] = field(
        default_factory=lambda: deque(maxlen=MAX_REPLAY_QUEUE_LENGTH)
    )


@dataclass(frozen=True)
class ActorImprover:
    """Runs PPO iterations. The result depends on neither the worker count nor interruptions."""

    options: RlFinetuneOptions
    task: Task
    template: Template
    distributions: episodes.Distributions
    label_weights: Mapping[str, float]  # how often to draw from each distribution
    create_controller: Callable[[Policy], Controller]  # puts the exploration shield on a policy
    worker_pool: WorkerPool
    settings: RlSettings
    state_path: Path

    def load_state(self, create_initial_weights: Callable[[], Weights]) -> ImprovementState:
        """Return the saved state, or else a new one whose actor has the weights that the function returns."""
        if self.state_path.exists():
            state: ImprovementState = load_state(self.state_path)
            return state
        return ImprovementState(TrainableActor(create_initial_weights(), self.template.codec))

    def _sample_new_specs(self, count: int, iteration: int, rng: np.random.Generator) -> list[episodes.EpisodeSpec]:
        first_seed = episodes.get_first_training_seed(self.options.seed, PPO_SEED_BLOCK)
        labels = list(self.label_weights)
        weights = np.array(list(self.label_weights.values()))
        label_indices = rng.choice(len(labels), count, p=weights / weights.sum())
        specs = []
        for seed, label_index in enumerate(label_indices, first_seed + iteration * self.settings.episode_count):
            targets = self.distributions[labels[label_index]].pads
            specs.append(episodes.EpisodeSpec(labels[label_index], seed, targets[int(rng.integers(len(targets)))]))
        return specs

    def _collect_trajectories(self, actor: SamplingActor, specs: list[episodes.EpisodeSpec]) -> Trajectories:
        environment = self.task.environment
        configs = episodes.EpisodeSet(self.distributions, specs).sample_configs()
        run_batch = partial(
            collect_trajectories,
            self.settings.create_simulator or environment.create_simulator,
            self.create_controller(actor),
            sorted({fault.part for distribution in self.distributions.values() for fault in distribution.faults}),
            environment.step_seconds,
        )
        batches = list(batched(configs, environment.max_batch_size, strict=False))
        results = dict(self.worker_pool.map(run_batch, batches, run_batch))
        return Trajectories.concatenate([results[batch_index] for batch_index in range(len(batches))])

    def _build_config(self, trajectories: Trajectories) -> PpoConfig:
        options = self.options
        typical_return = float(np.abs(trajectories.compute_returns()).mean()) or 1.0
        typical_reward = typical_return / float(trajectories.lengths.mean())
        failure_penalty = options.failure_penalty
        return PpoConfig(
            failure_penalty=DEFAULT_PENALTY_FACTOR * typical_return if failure_penalty is None else failure_penalty,
            veto_penalty=typical_reward if options.veto_penalty is None else options.veto_penalty,
            discount=self.settings.discount,
            learning_rate=self.settings.learning_rate,
            entropy_weight=self.settings.entropy_weight,
        )

    def _run_iteration(self, state: ImprovementState) -> None:
        iteration = len(state.curve)
        episode_count = self.settings.episode_count
        progress = state.step_count / self.settings.step_count
        rng = make_rng("ppo", self.options.seed, iteration)
        replay_count = min(len(state.replay_queue), int(REPLAY_FRACTION * episode_count))
        new_count = episode_count - replay_count
        starts = [(spec, 0) for spec in self._sample_new_specs(new_count, iteration, rng)]
        starts += [state.replay_queue.popleft() for _ in range(replay_count)]

        network = ActorNetwork(self.template, state.actor.export_weights())
        actor = SamplingActor(
            network, get_noise_scale(progress, network.codec.is_continuous), (self.options.seed, iteration)
        )
        trajectories = self._collect_trajectories(actor, [spec for spec, _ in starts])
        with limit_to_one_thread():
            state.learner = state.learner or PpoLearner(
                state.actor, self._build_config(trajectories), trajectories, rng
            )
            state.learner.run_update(trajectories, progress, rng, is_warmup=iteration < WARMUP_ITERATIONS)
        if not all(np.isfinite(values).all() for values in state.actor.export_weights().values()):
            raise InputError(f"PPO diverged at step {state.step_count:,}: lower --ppo-learning-rate")

        for (spec, earlier_replays), is_success in zip(starts, trajectories.is_success, strict=True):
            if not is_success and earlier_replays < MAX_REPLAYS:
                state.replay_queue.append((spec, earlier_replays + 1))
        state.step_count += len(trajectories.rewards)
        state.curve.append(
            IterationRecord(
                step=state.step_count,
                success_rate=float(trajectories.is_success[:new_count].mean()),
                reward=float(trajectories.compute_returns()[:new_count].mean()),
                veto_rate=float(trajectories.is_vetoed[: trajectories.lengths[:new_count].sum()].mean()),
            )
        )

    def improve_until(self, state: ImprovementState, step_count: int) -> None:
        """Update `state` until it has `step_count` steps of the environment, and save it."""
        save_time = monotonic()
        with create_progress_bar("improving", self.settings.step_count, "steps", state.step_count) as progress_bar:
            while state.step_count < step_count:
                previous_step_count = state.step_count
                self._run_iteration(state)
                record = state.curve[-1]
                postfix = f"success {record['success_rate']:.0%}, reward {record['reward']:.4g}"
                progress_bar.set_postfix_str(postfix, refresh=False)
                progress_bar.update(min(state.step_count, self.settings.step_count) - previous_step_count)
                if monotonic() - save_time >= self.options.save_every:
                    save_state(self.state_path, state)
                    save_time = monotonic()
        save_state(self.state_path, state)
