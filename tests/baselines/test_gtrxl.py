import zlib

import gymnasium
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lunar_pilot.baselines.checkpoint import NetworkConfig
from lunar_pilot.baselines.gtrxl import BIN_COUNT, Gtrxl, decode_values, encode_two_hot
from lunar_pilot.baselines.history import get_token_size
from lunar_pilot.baselines.hyperparameters import LANDER_HYPERPARAMETERS, PUBLISHED_GTRXL, Hyperparameters
from lunar_pilot.baselines.networks import export_weights, load_network
from lunar_pilot.baselines.policy import RlPolicy
from lunar_pilot.baselines.trainers import create_trainer
from lunar_pilot.core.jit import limit_to_one_thread
from lunar_pilot.core.records import ObservationBatch, Transition

PPO_SETTINGS = {"n_steps": 32, "batch_size": 256, "n_epochs": 4, "gamma": 0.9, "ent_coef": 0.0}
DEFAULT_NETWORK = LANDER_HYPERPARAMETERS["gtrxl"].network
CUE_REWARD = 50.0


@pytest.fixture(autouse=True)
def use_one_thread():
    with limit_to_one_thread():
        yield


class CueEnv(gymnasium.Env):
    """The first observation shows a cue, and the fourth action is rewarded if it equals the cue."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cue = np.random.default_rng(seed).integers(2)
        self.remaining_steps = 4
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.remaining_steps -= 1
        terminated = self.remaining_steps == 0
        reward = CUE_REWARD * (terminated and action == self.cue)
        return np.float32([0, self.remaining_steps == 1]), reward, terminated, False, {}


def create_cue_trainer(algorithm, total_steps, network):
    config = NetworkConfig(features=2, actions=2, **network)
    hyperparameters = Hyperparameters(total_steps=total_steps, learning_rate=3e-3, env_count=16, settings=PPO_SETTINGS)
    return create_trainer(
        algorithm, CueEnv, config, hyperparameters, seed=0, first_episode_seed=0, device="cpu"
    ), config


def randomize_weights(network):
    torch.manual_seed(0)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return network


@pytest.mark.parametrize(
    ("algorithm", "network", "expected_accuracy", "tolerance"),
    [("gtrxl", DEFAULT_NETWORK, 1.0, 0.05), ("ppo", {"width": 32}, 0.5, 0.15)],
)
def test_gtrxl_solves_a_memory_task_that_an_mlp_cannot(algorithm, network, expected_accuracy, tolerance):
    trainer, _ = create_cue_trainer(algorithm, 16_000, network)
    trainer.learn(lambda: None)
    assert np.mean(trainer.episode_returns[-300:]) / CUE_REWARD == pytest.approx(expected_accuracy, abs=tolerance)


@pytest.mark.parametrize("size", [DEFAULT_NETWORK, PUBLISHED_GTRXL.network, {"width": 32, "blocks": 3, "window": 2}])
def test_rollout_update_and_evaluation_use_the_same_window(size):
    trainer, config = create_cue_trainer("gtrxl", 1024, size)
    network = randomize_weights(trainer.get_network())
    trainer.model.train = lambda: None
    trainer.learn(lambda: None)  # two rollouts, so the second one's first windows reach into the first
    sequences = trainer.model.rollout_buffer.build_sequences()
    log_probs = network(sequences.tokens)[0].log_softmax(dim=-1).gather(-1, sequences.actions.long()[..., None])[..., 0]
    assert sequences.log_probs.std() > 0.01
    assert torch.allclose(log_probs, sequences.log_probs, atol=1e-4)

    policy = RlPolicy(network, config, lambda observations, _: observations)
    policy.reset([None])
    env_indices = np.array([0])
    for step in range(4):
        observations = sequences.tokens[:1, config.window - 1 + step, :2].numpy()
        output = policy.select_actions(ObservationBatch(env_indices, observations))
        actions = sequences.actions[:1, step].long().numpy()
        expected_log_prob = sequences.log_probs[0, step].item()
        assert np.log(output.probabilities[0, actions[0]]) == pytest.approx(expected_log_prob, abs=1e-4)
        assert output.diagnostics["attention"][0, -step - 1 :].sum() == pytest.approx(1, abs=1e-5)
        policy.observe_transition(Transition(env_indices, actions, None, None, np.zeros(1)))


@pytest.mark.parametrize("step_index", [0, 1, 5, 7, 30])
def test_an_output_depends_on_its_window_and_on_no_other_episode(step_index):
    config = NetworkConfig(features=3, actions=2, **DEFAULT_NETWORK)
    tokens = torch.randn(1, 20, get_token_size(config), generator=torch.Generator().manual_seed(1))
    step_indices = torch.arange(step_index - 19, step_index + 1)
    tokens[..., -1] = torch.where(step_indices < 0, 100 + step_indices, step_indices)
    randomize_weights(Gtrxl(config))(tokens.requires_grad_())[0][0, -1].sum().backward()
    positions_with_gradient = tokens.grad[0].abs().sum(dim=1).nonzero()[:, 0].tolist()
    assert positions_with_gradient == list(range(19 - min(step_index, config.window - 1), 20))


def test_two_hot_targets_decode_to_the_return():
    returns = torch.tensor([-300.0, -1, 0, 0.3, np.e - 1, 250])
    targets = encode_two_hot(returns)
    assert targets.shape == (6, BIN_COUNT)
    assert (targets > 1e-6).sum(dim=1).tolist() == [2, 2, 1, 2, 1, 2]
    assert decode_values(targets.log()).tolist() == pytest.approx(returns.tolist(), rel=1e-4, abs=1e-5)


def test_a_pixel_policy_keeps_the_weight_keys_of_format_1(tmp_path):
    """Each tensor is seeded by its key. The expected logits come from the code that defined format 1."""
    config = NetworkConfig(features=8 + 84 * 84, actions=4, width=32, blocks=1, window=2, pixels=True)
    weights = {
        key: torch.tensor(np.random.default_rng(zlib.crc32(key.encode())).normal(0, 0.2, tensor.shape))
        for key, tensor in export_weights(Gtrxl(config)).items()
    }
    save_file(weights, tmp_path / "weights")
    tokens = torch.tensor(np.random.default_rng(0).random((1, 2, get_token_size(config)))).float()
    tokens[..., -1] = 5
    logits = load_network("gtrxl", config, tmp_path / "weights").compute_outputs(tokens)["logits"]
    assert logits[0].tolist() == pytest.approx([-0.088391, -0.097661, 1.111942, -0.531222], abs=1e-3)
