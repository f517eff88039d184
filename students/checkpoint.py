"""A student's checkpoint: a stock model directory, and `pilot.json`, which holds its template and provenance."""

import copy
import hashlib
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator
from safetensors import SafetensorError
from safetensors.numpy import save_file

from lunar_pilot.core.validation import Record
from lunar_pilot.data.checkpoints import (
    METADATA_FILE,
    WEIGHTS_FILE,
    CheckpointMetadata,
    check_weights,
    compute_checkpoint_fingerprint,
    resolve_checkpoint_directory,
)
from lunar_pilot.data.files import compute_sha256, read_json, read_versioned_record, write_json
from lunar_pilot.data.provenance import TeacherProvenance
from lunar_pilot.prompts.template import Template

type StudentKind = Literal["laya", "causal", "mlp"]
type FinetuningMode = Literal["full", "top", "lora"]
type Weights = dict[str, NDArray[Any]]

EMBEDDING_MAP_FILE = "training.safetensors"
EMBEDDING_MAP_KEY = "embedding_map"
LAYA_CONFIG_FILE = "rl_agent_config.json"
ENCODER_CONFIG_FILE = "encoder/config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
ADAPTER_CONFIG_FILE = "adapter/adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter/adapter_model.safetensors"
READER_METADATA_FILE = "reader/reader.json"
READER_WEIGHTS_FILE = "reader/model.safetensors"
READER_FILES = (READER_METADATA_FILE, READER_WEIGHTS_FILE)
MLP_CONFIG_FILE = "config.json"
NETWORK_CONFIG_FILES = {"laya": ENCODER_CONFIG_FILE, "causal": "config.json", "mlp": MLP_CONFIG_FILE}
# The files that a model needs besides its weights. A text model's begin with the tokenizer, the network's
# configuration and the tokenizer's configuration, in that order.
CONFIG_FILES = {
    "laya": ("tokenizer/tokenizer.json", ENCODER_CONFIG_FILE, "tokenizer/tokenizer_config.json", LAYA_CONFIG_FILE),
    "causal": ("tokenizer.json", NETWORK_CONFIG_FILES["causal"], "tokenizer_config.json"),
    "mlp": (MLP_CONFIG_FILE,),
}
OPTIONAL_FILES = (GENERATION_CONFIG_FILE, EMBEDDING_MAP_FILE, ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, *READER_FILES)


class Provenance(Record, frozen=True):
    base: str  # "nano" and "mlp" are trained from scratch
    tune: FinetuningMode
    teacher: TeacherProvenance
    datasets: tuple[str, ...]  # SHA-256 of each manifest
    commands: tuple[str, ...]  # that trained it, in order
    samples: int  # states seen in training, counting repeats


class StudentMetadata(CheckpointMetadata, frozen=True):
    format_version: int = 2
    kind: StudentKind
    template: Template
    questions: dict[str, Any]  # exactly as Laya's `predict` takes them
    provenance: Provenance
    bits: int | None = None  # per weight, if MLX quantized it

    @model_validator(mode="after")
    def _validate_questions(self) -> Self:
        if list(self.questions.items()) != list(self.template.get_laya_questions().items()):
            raise ValueError("its questions are not those of its template")
        return self


@dataclass(frozen=True)
class ModelSpec:
    """A directory of configuration files, and the source of the weights."""

    kind: StudentKind
    directory: Path
    pretrained_weights: Literal["whole", "encoder", "none"] = "whole"
    weights_directory: Path | None = None  # default: `directory`
    is_nano: bool = False

    @property
    def network_config(self) -> dict[str, Any]:
        """In transformers' format, whose keys depend on the architecture."""
        is_bare_encoder = self.pretrained_weights == "encoder" and self.weights_directory == self.directory
        return dict(read_json(self.directory / ("config.json" if is_bare_encoder else NETWORK_CONFIG_FILES[self.kind])))

    @property
    def stored_vocabulary_size(self) -> int | None:
        """The rows of the stored embedding table, if phrase tokens give `network_config` another count."""
        if self.weights_directory is None:
            return None
        stored_size = copy.replace(self, directory=self.weights_directory).network_config.get("vocab_size")
        return None if stored_size == self.network_config.get("vocab_size") else stored_size

    @property
    def temperature(self) -> float:
        """The calibration temperature, from the file in which the upstream library reads it."""
        match self.kind:
            case "laya":
                return float(read_json(self.directory / LAYA_CONFIG_FILE)["temperature"][0])
            case "causal":
                return float(read_json(self.directory / GENERATION_CONFIG_FILE)["temperature"])
            case "mlp":
                return float(self.network_config["temperature"])


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    metadata: StudentMetadata

    @property
    def model(self) -> ModelSpec:
        return ModelSpec(self.metadata.kind, self.directory, is_nano=self.metadata.provenance.base == "nano")

    @property
    def fingerprint(self) -> str:
        """Identifies the weights and the metadata in reports."""
        return compute_checkpoint_fingerprint(self.directory)

    def compute_input_fingerprint(self) -> str:
        """Return a digest of every file that inference or further training reads, for resuming a run."""
        return compute_files_fingerprint(self.directory / name for name in self.list_files())

    def list_files(self) -> list[str]:
        """Return the relative paths of the checkpoint's files, except the training log."""
        optional_files = [name for name in OPTIONAL_FILES if (self.directory / name).exists()]
        return [METADATA_FILE, WEIGHTS_FILE, *CONFIG_FILES[self.metadata.kind], *optional_files]


def compute_files_fingerprint(paths: Iterable[Path]) -> str:
    """Return one SHA-256 digest of the files' contents, in order."""
    return hashlib.sha256(" ".join(map(compute_sha256, paths)).encode()).hexdigest()


def create_metadata(kind: StudentKind, task_name: str, template: Template, provenance: Provenance) -> StudentMetadata:
    """Describe a new student, in the oldest format version that can hold it."""
    is_version_1 = kind != "mlp" and template.codec.is_discrete
    return StudentMetadata(
        format_version=1 if is_version_1 else 2,
        kind=kind,
        task=task_name,
        template=template,
        questions=template.get_laya_questions(),
        provenance=provenance,
    )


def open_checkpoint(name: str | Path) -> Checkpoint:
    """Open a checkpoint directory, a run that holds one, or a Hub id. Raises InputError if a file is damaged."""
    directory = resolve_checkpoint_directory(name)
    checkpoint = Checkpoint(directory, read_versioned_record(directory / METADATA_FILE, StudentMetadata))
    check_weights(directory / WEIGHTS_FILE)
    for file_name in CONFIG_FILES[checkpoint.metadata.kind]:
        read_json(directory / file_name)
    return checkpoint


def write_weights(path: Path, weights: Weights) -> None:
    """Write a safetensors file with the user's default permissions."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    default_mode = path.stat().st_mode
    try:
        save_file({name: np.ascontiguousarray(values) for name, values in weights.items()}, path, {"format": "pt"})
    except SafetensorError as error:  # for example a full disk
        raise OSError(f"{error}: {path.parent}") from None
    path.chmod(default_mode)  # safetensors makes its files private


def write_model(output_directory: Path, model: ModelSpec, weights: Weights, temperature: float) -> None:
    """Write the configuration and the weights. They stay in float32, as validated and as further training needs."""
    copy_configuration(output_directory, model, temperature)
    upstream_weights = {
        name: values for name, values in weights.items() if name != EMBEDDING_MAP_KEY and ".lora_" not in name
    }
    write_weights(output_directory / WEIGHTS_FILE, upstream_weights)
    if EMBEDDING_MAP_KEY in weights:
        write_weights(output_directory / EMBEDDING_MAP_FILE, {EMBEDDING_MAP_KEY: weights[EMBEDDING_MAP_KEY]})


def _copy_files(source_directory: Path, output_directory: Path, file_names: Iterable[str]) -> None:
    for file_name in file_names:
        (output_directory / file_name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_directory / file_name, output_directory / file_name)


def _write_temperature(directory: Path, kind: StudentKind, temperature: float) -> None:
    if kind == "causal":
        write_json(directory / GENERATION_CONFIG_FILE, {"do_sample": True, "temperature": temperature})
        return
    path = directory / (LAYA_CONFIG_FILE if kind == "laya" else MLP_CONFIG_FILE)
    # Laya has one temperature for each question type, and "choice" is the first.
    write_json(path, read_json(path) | {"temperature": [temperature, 1.0, 1.0] if kind == "laya" else temperature})


def copy_configuration(output_directory: Path, model: ModelSpec, temperature: float) -> None:
    """Copy the tokenizer, the configuration files and any instruction reader, with a new `temperature`."""
    if (model.directory / READER_METADATA_FILE).exists():
        _copy_files(model.directory, output_directory, READER_FILES)
    _copy_files(model.directory, output_directory, CONFIG_FILES[model.kind])
    _write_temperature(output_directory, model.kind, temperature)


def copy_checkpoint(checkpoint: Checkpoint, output_directory: Path, temperature: float) -> None:
    """Copy every file except the training log, with a new `temperature`."""
    _copy_files(checkpoint.directory, output_directory, checkpoint.list_files())
    _write_temperature(output_directory, checkpoint.metadata.kind, temperature)


def write_metadata(output_directory: Path, metadata: StudentMetadata) -> None:
    write_json(output_directory / METADATA_FILE, metadata.model_dump(mode="json"))


def get_torch_weight_name(name: str) -> str:
    """Convert a Laya weight's name in laya-mlx to its name in torch. A torch name is returned unchanged."""
    name = name.replace(".in_proj.weight", ".in_proj_weight").replace(".in_proj.bias", ".in_proj_bias")
    return name.replace(".layers.", ".", 1) if name.startswith(("scorer.", "act_head.")) else name
