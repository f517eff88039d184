"""Trains the linear policy with CMA-ES."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from lunar_pilot.baselines.hyperparameters import Hyperparameters
from lunar_pilot.baselines.networks import LinearNetwork, Network
from lunar_pilot.baselines.rewards import EnvFactory, EpisodeScore, evaluate_linear_policy
from lunar_pilot.core.episode import make_rng
from lunar_pilot.core.workers import WorkerPool

INITIAL_EPISODE_COUNT = 4  # per candidate
MEAN_AVERAGING_RATE = 0.15  # per generation
# One local optimum descends well and then keeps firing. So the search restarts after RESTART_TIMEOUT_STEPS, unless
# some generation has reached MIN_SUCCESS_RATE.
MIN_SUCCESS_RATE = 0.5
RESTART_TIMEOUT_STEPS = 1_200_000


class CmaEsTrainer:
    """CMA-ES from pycma. A generation's candidates share their seeds, and later generations use more seeds."""

    def __init__(self, create_env: EnvFactory, hyperparameters: Hyperparameters, seed: int, first_seed: int) -> None:
        self.step_count = 0
        self.episode_returns: list[float] = []
        self._create_env = create_env
        self._hyperparameters = hyperparameters
        self._next_seed = first_seed
        self._rng = make_rng("evolution", seed)
        self._restart_search()

    def _restart_search(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            import cma

        rng = self._rng
        settings = {"randn": lambda *shape: rng.standard_normal(shape), "seed": np.nan, "verbose": -9}
        self._averaged_mean = np.zeros(LinearNetwork.COEFFICIENT_COUNT)
        self._restart_step = float(self.step_count + RESTART_TIMEOUT_STEPS)
        self._strategy = cma.CMAEvolutionStrategy(
            self._averaged_mean.copy(), self._hyperparameters.learning_rate, settings | self._hyperparameters.settings
        )

    def get_network(self) -> Network:
        return LinearNetwork(self._averaged_mean)

    def _take_seeds(self) -> range:
        """Return the next generation's seeds. Their count grows linearly, and is `env_count` halfway through."""
        growth = 2 * (self._hyperparameters.env_count - INITIAL_EPISODE_COUNT)
        episode_count = INITIAL_EPISODE_COUNT + round(growth * self.step_count / self._hyperparameters.total_steps)
        self._next_seed += episode_count
        return range(self._next_seed - episode_count, self._next_seed)

    def _run_generation(self) -> list[EpisodeScore]:
        candidates = self._strategy.ask()
        evaluate = partial(evaluate_linear_policy, self._create_env, self._hyperparameters.shaping, self._take_seeds())
        matrices = [LinearNetwork.build_matrix(candidate) for candidate in candidates]
        scores_by_index = dict(WorkerPool().map(evaluate, matrices, evaluate))
        candidate_scores = [scores_by_index[index] for index in range(len(candidates))]
        losses = [-np.mean([score.shaped_return for score in scores]) for scores in candidate_scores]
        self._strategy.tell(candidates, losses)
        # Noise moves the mean around the optimum, so its moving average is closer.
        self._averaged_mean += MEAN_AVERAGING_RATE * (self._strategy.mean - self._averaged_mean)
        return [score for scores in candidate_scores for score in scores]

    def learn(self, callback: Callable[[], None]) -> None:
        while self.step_count < self._hyperparameters.total_steps:
            if self.step_count >= self._restart_step:
                self._restart_search()
            scores = self._run_generation()
            self.step_count += sum(score.step_count for score in scores)
            self.episode_returns += [score.episode_return for score in scores]
            if np.mean([score.succeeded for score in scores]) >= MIN_SUCCESS_RATE:
                self._restart_step = np.inf
            callback()
