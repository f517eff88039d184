"""A checkpoint as a policy: features to a prompt, the prompt to probabilities, and those to an action."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.interfaces import Policy
from lunar_pilot.core.records import FeatureMap, Floats, ObservationBatch, PolicyOutput
from lunar_pilot.prompts.render import PromptRenderer
from lunar_pilot.students.backend import BackendName, Precision, resolve_backend_name
from lunar_pilot.students.backend_runner import BackendRunner
from lunar_pilot.students.calibration import TEMPERATURE_BOUNDS
from lunar_pilot.students.checkpoint import Checkpoint
from lunar_pilot.students.graph.runners import MlpRunner, NanoRunner


class LazyPrompts(Sequence[str]):
    """A batch's prompts, rendered on first access. `nano` looks its tokens up from the features, and needs no text."""

    def __init__(self, renderer: PromptRenderer, features: FeatureMap, row_count: int) -> None:
        self._renderer = renderer
        self._features = features
        self._row_count = row_count

    @cached_property
    def _prompts(self) -> list[str]:
        return self._renderer.render_prompts(self._features)

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, index: Any) -> Any:
        return self._prompts[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._prompts)

    def __eq__(self, other: object) -> bool:
        return other == self._prompts


class Student(Policy):
    """Runs `mlp`, and by default `nano`, as a compiled graph on the CPU, and other models on torch or MLX."""

    is_network = True

    def __init__(
        self, checkpoint: Checkpoint, backend: BackendName = "auto", device: str = "auto", precision: Precision = "fp32"
    ) -> None:
        model = checkpoint.model
        if checkpoint.metadata.bits:
            if backend == "torch":
                raise InputError(f"{checkpoint.directory} is quantised for MLX: use --backend mlx")
            backend = "mlx"
        self.checkpoint = checkpoint
        self.template = checkpoint.metadata.template
        self._codec = self.template.codec
        self._renderer = PromptRenderer(self.template)
        temperature = float(np.clip(model.temperature, *TEMPERATURE_BOUNDS))
        if device == "auto" and model.is_nano:
            device = "cpu"  # a GPU's launch latency exceeds the CPU's whole computation

        self.runner: MlpRunner | NanoRunner | BackendRunner
        self.backend_description = "numba on cpu"
        if model.kind == "mlp":
            self.runner = MlpRunner(checkpoint, temperature)
        elif model.is_nano and device == "cpu" and backend != "mlx":
            self.runner = NanoRunner(checkpoint, temperature)
        else:
            backend = resolve_backend_name(backend, model)
            self.runner = BackendRunner(checkpoint, temperature, backend, device, precision)
            self.backend_description = f"{backend} on {self.runner.device}"
        # torch and MLX use their own threads or the GPU, so worker processes would not help.
        self.uses_all_cores = isinstance(self.runner, BackendRunner)

    def answer(self, prompts: Sequence[str]) -> list[Floats]:
        """Compute a text student's calibrated probabilities.

        Args:
            prompts: Texts as the checkpoint's template renders them.
        Returns:
            One array of shape (prompt_count, option_count) for each question, or for each continuous actuator.
        """
        if isinstance(self.runner, MlpRunner):
            raise InputError(f"{self.checkpoint.directory} is an mlp student, which reads numbers and not prompts")
        return self.runner.answer_prompts(prompts)

    def select_actions(self, batch: ObservationBatch) -> PolicyOutput:
        runner = self.runner
        if isinstance(runner, BackendRunner):
            prompts = self._renderer.render_prompts(batch.features)
            return PolicyOutput(*self._codec.decode_answers(runner.answer_prompts(prompts)), prompts=prompts)
        actions, probabilities = self._codec.decode_probabilities(runner.answer_features(batch.features))
        if not isinstance(runner, NanoRunner):
            return PolicyOutput(actions, probabilities)
        return PolicyOutput(actions, probabilities, None, LazyPrompts(self._renderer, batch.features, len(actions)))
