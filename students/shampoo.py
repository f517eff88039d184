"""The update rule of `--optimizer shampoo`, in operators that torch and MLX share.

The inputs of a layer are dominated by a few directions that hardly depend on the prompt, and a first-order
optimizer spends most of its step on those. This rule whitens the input side of a matrix with the covariance of its
gradients, as one-sided Shampoo does, and applies Muon's orthogonalization in the whitened coordinates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lunar_pilot.students.backend import ADAMW_UPDATE_RMS, OptimizerName, TrainerConfig, is_hidden_matrix
from lunar_pilot.students.checkpoint import FinetuningMode

MOMENTUM = 0.9
COVARIANCE_DECAY = 0.95
DAMPING = 0.03  # added to the covariance's diagonal, as a fraction of the diagonal's mean
REFACTORIZATION_INTERVAL = 10  # steps
MAX_WHITENED_SIZE = 2048  # columns. The state of a wider matrix would be larger than the layer itself.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Muon's
NEWTON_SCHULZ_STEP_COUNT = 5
EPSILON = 1e-16  # keeps the update of a zero gradient at zero
HEAD_LEARNING_RATE_SCALE = 0.25  # with LoRA, for every weight but the adapters and the embedding map
MAPPING_LEARNING_RATE_SCALE = 2.0  # when all weights train, for the embedding map, whose entries are the largest

type ShampooState = dict[str, Any]


@dataclass(frozen=True)
class ShampooRule:
    """How one matrix is updated."""

    is_transposed: bool  # whether its rows, and not its columns, are the inputs
    is_whitened: bool
    is_orthogonalized: bool


def find_rule(weight_name: str, shape: tuple[int, ...], mode: FinetuningMode) -> ShampooRule | None:
    """Return the rule for a weight under its torch or MLX name, or None if AdamW updates it."""
    is_transposed = weight_name.endswith((".mapping", ".lora_a", ".lora_b"))  # mlx-lm stores adapters transposed
    is_layer_matrix = ".lora_" in weight_name if mode == "lora" else is_hidden_matrix(weight_name, shape)
    is_scorer_matrix = weight_name.startswith("scorer.") and len(shape) == 2 and shape[0] > 1
    if not (is_layer_matrix or is_transposed or is_scorer_matrix):
        return None
    is_whitened = ".lora_b" not in weight_name.lower() and shape[0 if is_transposed else 1] <= MAX_WHITENED_SIZE
    return ShampooRule(is_transposed, is_whitened, is_orthogonalized=mode != "lora" or not is_scorer_matrix)


def select_optimizer(weight_name: str, shape: tuple[int, ...], config: TrainerConfig) -> tuple[OptimizerName, float]:
    """Return the optimizer of one weight, and its fraction of the schedule's learning rate."""
    if config.optimizer != "shampoo":
        return config.optimizer if is_hidden_matrix(weight_name, shape) else "adamw", 1.0
    name: OptimizerName = "shampoo" if find_rule(weight_name, shape, config.finetuning_mode) else "adamw"
    is_mapping = weight_name.endswith(".mapping")
    if config.finetuning_mode == "lora":
        return name, 1.0 if is_mapping or ".lora_" in weight_name else HEAD_LEARNING_RATE_SCALE
    return name, MAPPING_LEARNING_RATE_SCALE if is_mapping else 1.0


def _orthogonalize_matrix(matrix: Any) -> Any:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    matrix = matrix * ((matrix * matrix).sum() + EPSILON) ** -0.5
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * (gram @ gram)) @ matrix
    return matrix


def compute_update(
    gradient: Any, state: ShampooState, rule: ShampooRule, compute_whitening: Callable[[Any, Any], Any]
) -> Any:
    """Advance `state` by one step, and return the direction to subtract from the weight.

    Args:
        gradient: A matrix.
        state: The weight's arrays. Before the first step it has at most `step_count`, which is 0.
        rule: From `find_rule`.
        compute_whitening: From a covariance and a scalar to the inverse of the lower Cholesky factor of
            `covariance + scalar * identity`.
    Returns:
        The gradient's shape, with a root mean square of `ADAMW_UPDATE_RMS`.
    """
    gradient = gradient.T if rule.is_transposed else gradient
    step_index = state["step_count"] if state else 0
    state["step_count"] = step_index + 1
    state["momentum"] = MOMENTUM * state.get("momentum", 0.0) + (1 - MOMENTUM) * gradient
    update = MOMENTUM * state["momentum"] + (1 - MOMENTUM) * gradient
    if rule.is_whitened:
        covariance = COVARIANCE_DECAY * state.get("covariance", 0.0) + gradient.T @ gradient
        state["covariance"] = covariance
        if step_index % REFACTORIZATION_INTERVAL == 0:
            state["whitening"] = compute_whitening(covariance, DAMPING * covariance.diagonal().mean() + EPSILON)
        update = update @ state["whitening"].T
    if rule.is_orthogonalized:
        update = _orthogonalize_matrix(update)
    if rule.is_whitened:
        update = update @ state["whitening"]
    update = update * ADAMW_UPDATE_RMS * ((update * update).mean() + EPSILON) ** -0.5
    return update.T if rule.is_transposed else update
