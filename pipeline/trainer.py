"""From training options to a trained checkpoint: the part that `finetune` and `dagger` share."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lunar_pilot.core.answers import LABEL_TEMPERATURE_SCALE
from lunar_pilot.core.errors import InputError
from lunar_pilot.core.progress import log_info
from lunar_pilot.data.checkpoints import TRAINING_LOG_FILE, read_training_log
from lunar_pilot.data.dataset import Dataset
from lunar_pilot.data.files import read_json, write_atomically, write_json
from lunar_pilot.pipeline.option_groups import TrainingOptions
from lunar_pilot.pipeline.training_recipe import count_warmup_steps, fit_batch_size, is_pretrained, resolve_recipe
from lunar_pilot.prompts.template import Template
from lunar_pilot.students.adapters import write_adapter
from lunar_pilot.students.backend import TrainerConfig, load_backend, resolve_backend_name
from lunar_pilot.students.calibration import MIN_CALIBRATION_ROW_COUNT, has_enough_rows
from lunar_pilot.students.checkpoint import FinetuningMode, ModelSpec, StudentMetadata, write_metadata, write_model
from lunar_pilot.students.compute_cost import CostModel, format_duration, read_network_size
from lunar_pilot.students.distributed import DistributedState, is_distributed_launch
from lunar_pilot.students.encoding import TokenBatch
from lunar_pilot.students.objective import Objective
from lunar_pilot.students.training import CurvePoint, Schedule, TrainingLoop
from lunar_pilot.students.training_data import create_datasets
from lunar_pilot.students.warmup import needs_skipped_updates

type CurveLogger = Callable[[CurvePoint], None]

LENGTH_SAMPLE_SIZE = 256  # rows that the token count is estimated from
SEEDS_PER_RUN = 1001  # one for each round


class TrainingContext:
    """The backend, the device and the processes, checked against the options before any work starts."""

    def __init__(self, options: TrainingOptions, model: ModelSpec | None = None, *, is_mlp: bool = False) -> None:
        """`model` is None for a base that is trained from scratch, and `is_mlp` then says which one it is."""
        if options.steps and options.epochs:
            raise InputError(f"give --steps {options.steps} or --epochs {options.epochs:g}, not both")
        needs_accelerate = bool(is_distributed_launch() or options.track or options.precision == "bf16")
        if needs_accelerate and options.backend == "mlx":
            raise InputError("launchers, --track and bf16 come from accelerate: use --backend torch for them")
        self.options = options
        self.backend_name = "torch" if needs_accelerate else resolve_backend_name(options.backend, model)
        self.backend = load_backend(self.backend_name)
        # Launching the kernels of an mlp step takes longer than computing it on a CPU.
        prefers_cpu = options.device == "auto" and (model.kind == "mlp" if model else is_mlp)
        self.device = self.backend.select_device("cpu" if prefers_cpu else options.device)
        self.distributed_state = DistributedState(self.device)

    def log_device(self) -> None:
        """Say where training runs."""
        process_count = self.distributed_state.world_size
        suffix = f", in {process_count} processes" if process_count > 1 else ""
        log_info(f"Training with {self.backend_name} on {self.device}{suffix}.")

    @contextmanager
    def open_trackers(self, output_directory: Path) -> Iterator[CurveLogger]:
        """Yield a function that logs one point of the curve to the trackers of `--track`."""
        if not self.options.track:
            yield lambda point: None
            return
        from lunar_pilot.students.backends.torch.tracking import open_trackers

        with open_trackers(self.options.track.split(","), output_directory / "logs", self.device) as log_point:
            yield log_point


class StudentTrainer:
    """One student's training data, which grows as datasets are added, and the rounds of training on it."""

    def __init__(
        self,
        context: TrainingContext,
        model: ModelSpec,
        template: Template,
        work_directory: Path,
        inherited_finetuning_mode: FinetuningMode | None = None,
        matched_softness: float = LABEL_TEMPERATURE_SCALE,
    ) -> None:
        options = context.options
        self._context = context
        self._template = template
        self._work_directory = work_directory
        self._dataset_fingerprints: list[str] = []
        self._pass_count = context.distributed_state.world_size * options.accumulate
        self.began_on_cpu = context.distributed_state.run_on_main_process(self._record_first_device) == "cpu"
        self._recipe = resolve_recipe(options, model, inherited_finetuning_mode, is_cpu=self.began_on_cpu)
        self._defaults = self._recipe.defaults
        self._temperature = self._recipe.compute_temperature(matched_softness)
        self.finetuning_mode = self._recipe.finetuning_mode
        if options.batch:
            self._check_batch_size(options.batch)
        self._training_dataset, self._validation_dataset = create_datasets(
            model, template, context.backend.build_head, self._recipe.label_temperature_scale, work_directory
        )

    def _record_first_device(self) -> str:
        """Return the device on which the run began. A run that resumes on another keeps that one's defaults."""
        path = self._work_directory / "device.json"
        if not path.exists():
            write_json(path, self._context.device)
        return str(read_json(path))

    def add_dataset(self, dataset: Dataset) -> None:
        """Add the training split. The first dataset that has a validation split provides the validation set."""
        self._dataset_fingerprints.append(dataset.fingerprint)
        self._training_dataset.add_tables(dataset.iter_examples("train", self._template))
        if not len(self._validation_dataset):
            stride = math.ceil(dataset.manifest.count_rows("validation") / self._defaults.max_validation_row_count)
            self._validation_dataset.add_tables(dataset.iter_examples("validation", self._template), stride)

    def build_cost_model(self, model: ModelSpec) -> CostModel:
        """Measure the device, for estimates of a pretrained `model`'s times. A dataset must have been added."""
        flop_rate = self._context.backend.measure_flop_rate(self._context.device)
        return CostModel(read_network_size(model), self._count_state_tokens(), flop_rate)

    def estimate_round_seconds(self, model: ModelSpec, round_index: int = 0) -> float:
        """Estimate the time of `train_round` for a pretrained `model`."""
        schedule = self._build_schedule(model, round_index)
        seconds = self.build_cost_model(model).estimate_training_seconds(
            schedule, self.finetuning_mode, self._recipe.warmup_layer_count
        )
        return seconds / self._context.distributed_state.world_size

    def train_round(
        self,
        model: ModelSpec,
        metadata: StudentMetadata,
        output_directory: Path,
        log_point: CurveLogger,
        round_index: int = 0,
    ) -> None:
        """Train on all data added so far, and write a checkpoint.

        Args:
            model: The model to start from.
            metadata: Describes the student as it was before this round.
            output_directory: The new checkpoint.
            log_point: Called with each point of the curve. Steps count on from those of `model`.
            round_index: Selects the seed, and the saved state to resume from.
        """
        context = self._context
        schedule = self._build_schedule(model, round_index)
        if is_pretrained(model):
            duration = format_duration(self.estimate_round_seconds(model, round_index))
            log_info(f"{schedule.step_count:,} steps of {schedule.batch_size} states will take {duration}.")
        config = self._build_trainer_config(model, schedule.seed)
        earlier_curve: list[CurvePoint] = read_training_log(model.directory)["curve"]
        step_offset = earlier_curve[-1]["step"] if earlier_curve else 0

        def shift_point(point: CurvePoint) -> CurvePoint:
            return point | {"step": step_offset + point["step"]}

        if config.compile:
            gc.collect()  # a compiled layer is a reference cycle, so the last round's would stay on the device
        try:
            learner = context.backend.create_learner(model, self._template, config)
            curve = TrainingLoop(
                learner,
                Objective(model.kind, self._template.codec, temperature=config.temperature),
                self._training_dataset,
                self._validation_dataset,
                schedule,
                self._get_state_directory(round_index),
                context.distributed_state,
                prefetch=context.device != "cpu",
            ).run_schedule(lambda point: log_point(shift_point(point)))
        except MemoryError:
            raise InputError(
                f"there is too little memory on {context.device}, and earlier saves are unchanged: raise"
                " --accumulate, which gives the same result in smaller passes, or choose --tune top or lora"
            ) from None
        validation_row_count = len(self._validation_dataset)
        if not (self._template.codec.is_continuous or has_enough_rows(validation_row_count)):
            log_info(
                f"Confidence is not calibrated: there are {validation_row_count} validation rows,"
                f" and a temperature needs {MIN_CALIBRATION_ROW_COUNT}."
            )

        def save_checkpoint() -> None:
            weights = learner.export_weights()
            training_log = {"curve": [*earlier_curve, *map(shift_point, curve)], "rounds": []}
            with write_atomically(output_directory) as temporary_directory:
                write_model(temporary_directory, model, weights, curve[-1].get("temperature", 1.0))
                write_adapter(temporary_directory, model, weights, metadata.provenance.base)
                write_metadata(temporary_directory, self._update_provenance(metadata, schedule))
                write_json(temporary_directory / TRAINING_LOG_FILE, training_log)

        context.distributed_state.run_on_main_process(save_checkpoint)

    def _check_batch_size(self, batch_size: int) -> None:
        if batch_size % self._pass_count:
            raise InputError(
                f"--batch {batch_size} must be a multiple of processes x --accumulate, which is {self._pass_count}"
            )

    def _get_state_directory(self, round_index: int) -> Path:
        return self._work_directory / f"saves-{round_index}"

    def _count_state_tokens(self) -> int:
        sample_indices = np.linspace(0, len(self._training_dataset) - 1, LENGTH_SAMPLE_SIZE).astype(np.int64)
        sample = self._training_dataset.get_batch(sample_indices)[0]
        assert isinstance(sample, TokenBatch)
        return sample.input_ids.size // LENGTH_SAMPLE_SIZE

    def _select_batch_size(self, model: ModelSpec, state_directory: Path) -> int:
        """Return the default batch size. A resumed round keeps its own, whatever the device and `--accumulate`."""
        path = state_directory / "batch_size.json"
        if any(state_directory.glob("step-*")) and path.exists():
            return int(read_json(path))
        batch_size = self._defaults.batch_size
        if is_pretrained(model) and (gpu_memory_bytes := self._context.backend.get_gpu_memory(self._context.device)):
            batch_size = fit_batch_size(batch_size, model, self._count_state_tokens(), gpu_memory_bytes)
        batch_size = math.ceil(batch_size / self._pass_count) * self._pass_count
        write_json(path, batch_size)
        return batch_size

    def _build_schedule(self, model: ModelSpec, round_index: int) -> Schedule:
        options = self._context.options
        batch_size = options.batch or self._context.distributed_state.run_on_main_process(
            lambda: self._select_batch_size(model, self._get_state_directory(round_index))
        )
        self._check_batch_size(batch_size)
        step_count = options.steps or self._defaults.step_count
        if options.epochs:
            step_count = math.ceil(options.epochs * len(self._training_dataset) / batch_size)
        return Schedule(
            step_count=step_count,
            batch_size=batch_size,
            micro_batch_count=options.accumulate,
            peak_learning_rate=self._recipe.peak_learning_rate,
            seed=options.seed * SEEDS_PER_RUN + round_index,
            save_interval_seconds=options.save_every,
            warmup_step_count=count_warmup_steps(step_count, model, self._recipe.warmup_layer_count),
            measures_skipped_updates=needs_skipped_updates(model),
            samples_by_regret=self._defaults.samples_by_regret,
        )

    def _build_trainer_config(self, model: ModelSpec, seed: int) -> TrainerConfig:
        options = self._context.options
        device = self._context.device
        # bfloat16 resolves 0.4% of a value, which is more than a small network's error on a continuous action.
        needs_float32 = model.kind == "mlp" or (model.is_nano and self._template.codec.is_continuous)
        return TrainerConfig(
            finetuning_mode=self.finetuning_mode,
            seed=seed,
            device=device,
            optimizer=self._recipe.optimizer,
            precision="fp32" if options.precision == "auto" and needs_float32 else options.precision,
            compile=device.startswith("cuda") and is_pretrained(model) if options.compile is None else options.compile,
            temperature=self._temperature,
            warmup_layer_count=self._recipe.warmup_layer_count,
        )

    def _update_provenance(self, metadata: StudentMetadata, schedule: Schedule) -> StudentMetadata:
        provenance = metadata.provenance
        changes = {
            "tune": self.finetuning_mode,
            "datasets": tuple(dict.fromkeys((*provenance.datasets, *self._dataset_fingerprints))),
            "samples": provenance.samples + schedule.step_count * schedule.batch_size,
        }
        return metadata.model_copy(update={"provenance": provenance.model_copy(update=changes)})
