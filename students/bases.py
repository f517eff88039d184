"""From a `--base` value to a `ModelSpec` that either backend can train."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lunar_pilot.core.errors import InputError
from lunar_pilot.core.validation import normalize_name
from lunar_pilot.data.checkpoints import check_weights
from lunar_pilot.data.files import read_json, write_json
from lunar_pilot.data.hub import resolve_directory
from lunar_pilot.prompts.template import Template
from lunar_pilot.students import mlp, nano, phrase_tokens
from lunar_pilot.students.checkpoint import (
    CONFIG_FILES,
    EMBEDDING_MAP_FILE,
    LAYA_CONFIG_FILE,
    NETWORK_CONFIG_FILES,
    ModelSpec,
    compute_files_fingerprint,
)
from lunar_pilot.students.encoding import DEFAULT_HEAD_MAX_LENGTH, DEFAULT_MAX_LENGTH

PUBLISHED_LAYA_ID = "convaiinnovations/laya-multilingual"
SPECIAL_TOKEN_NAMES = ("bos_token", "eos_token", *nano.SPECIAL_TOKENS)
# Laya applies these on top of the fitted temperature, and they describe the base, not the student.
INHERITED_CALIBRATION_KEYS = ("temperature_by_options", "binning_map", "lang_temperatures")
MIN_PROMPT_LENGTH = 32  # tokens of a row that the question may never take


@dataclass(frozen=True)
class Architecture:
    """The options `--width`, `--layers`, `--head-layers` and `--tokens`."""

    width: int = 64
    layer_count: int | None = None
    head_layer_count: int = 0
    uses_phrase_tokens: bool = True


@dataclass(frozen=True)
class Base:
    """A resolved `--base`. Its paths are valid only on the node that resolved it."""

    name: str  # holds no local path
    source: ModelSpec | None = None  # None for `nano` and `mlp`

    def compute_fingerprint(self) -> str:
        """Return a digest of the weights, the configuration and the tokenizer."""
        if self.source is None:
            return self.name
        patterns = ("model*.safetensors", EMBEDDING_MAP_FILE, "*.json", "encoder/*.json", "tokenizer/*.json")
        paths = [path for pattern in patterns for path in sorted(self.source.directory.glob(pattern))]
        return compute_files_fingerprint(paths)


def resolve_base(name_or_path: str) -> Base:
    """Identify a base, and download it if it is a Hub id. Raises InputError if it cannot be trained."""
    if normalize_name(name_or_path) in ("nano", "mlp"):
        return Base(normalize_name(name_or_path))
    name = PUBLISHED_LAYA_ID if normalize_name(name_or_path) == "laya" else name_or_path
    directory = resolve_directory(name)
    weight_paths = list(directory.glob("model*.safetensors"))
    if not weight_paths:
        raise InputError(f"--base {name} is not a model that can be a base: it has no safetensors weights")
    for path in weight_paths:
        check_weights(path)
    public_name = f"./{Path(name).resolve().name}" if Path(name).exists() else name

    if (directory / LAYA_CONFIG_FILE).exists():
        if read_json(directory / LAYA_CONFIG_FILE).get("option_layout", "sequential") != "sequential":
            raise InputError(f"--base {name} uses Laya's parallel option layout: choose a base with the sequential one")
        return Base(public_name, ModelSpec("laya", directory, "whole", directory))
    config = read_json(directory / "config.json")
    if config.get("model_type") == "mlp":
        raise InputError(f"--base {name} is an mlp checkpoint: train it further with `dagger`, or use --base mlp")
    if any(class_name.endswith(("ForCausalLM", "LMHeadModel")) for class_name in config.get("architectures") or ()):
        return Base(public_name, ModelSpec("causal", directory, "whole", directory))
    return Base(public_name, ModelSpec("laya", directory, "encoder", directory))


def _create_laya_config(encoder_name: str, head_layer_count: int) -> dict[str, Any]:
    return {
        "encoder": encoder_name,
        "head_layers": head_layer_count,
        "act_costs": {"escalate": 0.5},
        "max_len": DEFAULT_MAX_LENGTH,
        "head_max_len": DEFAULT_HEAD_MAX_LENGTH,
        "temperature": [1.0, 1.0, 1.0],
    }


def _write_laya_config(model: ModelSpec, laya_config: dict[str, Any], template: Template) -> None:
    laya_config = {key: value for key, value in laya_config.items() if key not in INHERITED_CALIBRATION_KEYS}
    if template.actuators:  # one question lists the levels of up to 32 actuators
        max_length = model.network_config.get("max_position_embeddings", DEFAULT_MAX_LENGTH)
        laya_config |= {"max_len": max_length, "head_max_len": max_length - MIN_PROMPT_LENGTH}
    write_json(model.directory / LAYA_CONFIG_FILE, laya_config)


def _copy_tokenizer(source_directory: Path, model: ModelSpec) -> dict[str, str]:
    """Copy a tokenizer and return its special tokens.

    The copy names the generic class, so that every library runs `tokenizer.json` unchanged and none rewrites it.
    """
    config = read_json(source_directory / "tokenizer_config.json")
    if (legacy_path := source_directory / "special_tokens_map.json").exists():
        config = read_json(legacy_path) | {name: token for name, token in config.items() if token}
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name in SPECIAL_TOKEN_NAMES
        if (token := config.get(name))
    }
    tokenizer = read_json(source_directory / "tokenizer.json") | {"truncation": None, "padding": None}
    tokenizer_path = model.directory / CONFIG_FILES[model.kind][0]
    write_json(tokenizer_path, tokenizer)
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens}
    write_json(tokenizer_path.with_name("tokenizer_config.json"), tokenizer_config)
    return special_tokens


def _build_network_config(name: str, source: ModelSpec, layer_count: int | None) -> dict[str, Any]:
    """Return the base's configuration for float32 weights, with only the first `layer_count` layers if given."""
    dropped_keys = ("dtype", "torch_dtype", "_name_or_path")
    config = {key: value for key, value in source.network_config.items() if key not in dropped_keys}
    if not layer_count:
        return config
    if source.pretrained_weights == "whole":
        raise InputError(f"--layers is for nano, mlp and plain encoders: {name} has a head that needs all its layers")
    if layer_count > config.get("num_hidden_layers", 0):
        raise InputError(f"--layers is {layer_count}, and {name} has {config.get('num_hidden_layers', 'no count')}")
    config["num_hidden_layers"] = layer_count
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][:layer_count]
    return config


def _prepare_pretrained_model(
    name: str, source: ModelSpec, template: Template, directory: Path, architecture: Architecture
) -> ModelSpec:
    model = ModelSpec(source.kind, directory, source.pretrained_weights, source.directory)
    is_laya_checkpoint = source.kind == "laya" and source.pretrained_weights == "whole"
    network_config = _build_network_config(name, source, architecture.layer_count)
    write_json(directory / NETWORK_CONFIG_FILES[model.kind], network_config)
    special_tokens = _copy_tokenizer(source.directory / "tokenizer" if is_laya_checkpoint else source.directory, model)
    if is_laya_checkpoint:
        laya_config = read_json(source.directory / LAYA_CONFIG_FILE)
        _write_laya_config(model, laya_config, template)
        if laya_config.get("encoder") == "nano":  # its whole vocabulary is phrases already
            return model
    elif model.kind == "laya":
        if "mask_token" not in special_tokens:
            raise InputError(f"--base {name} is neither a causal language model nor an encoder with a mask token")
        _write_laya_config(model, _create_laya_config(name, architecture.head_layer_count), template)
    phrase_tokens.remove_phrase_tokens(model)
    if architecture.uses_phrase_tokens:
        phrase_tokens.add_phrase_tokens(model, template, source)
    return model


def prepare_base_model(base: Base, template: Template, directory: Path, architecture: Architecture) -> ModelSpec:
    """Write the student's configuration and tokenizer to `directory`. Pretrained weights are not copied."""
    if base.source:
        return _prepare_pretrained_model(base.name, base.source, template, directory, architecture)
    if base.name == "mlp":
        layer_count = architecture.layer_count or mlp.DEFAULT_LAYER_COUNT
        mlp.write_configuration(directory, template, architecture.width, layer_count)
        return ModelSpec("mlp", directory, "none")
    layer_count = architecture.layer_count or nano.DEFAULT_LAYER_COUNT
    nano.write_configuration(directory, template, architecture.width, layer_count)
    model = ModelSpec("laya", directory, "none", is_nano=True)
    _write_laya_config(model, _create_laya_config(base.name, architecture.head_layer_count), template)
    return model
