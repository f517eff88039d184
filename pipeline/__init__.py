"""The stages, as functions that take the same options as the commands. Each is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from lunar_pilot.tasks.plant.definition import Plant

if TYPE_CHECKING:
    from lunar_pilot.pipeline.stages.check import check
    from lunar_pilot.pipeline.stages.compare import compare
    from lunar_pilot.pipeline.stages.dagger import dagger
    from lunar_pilot.pipeline.stages.demo import demo
    from lunar_pilot.pipeline.stages.export import export
    from lunar_pilot.pipeline.stages.finetune import finetune
    from lunar_pilot.pipeline.stages.generate import generate
    from lunar_pilot.pipeline.stages.import_logs import import_logs
    from lunar_pilot.pipeline.stages.lab import lab
    from lunar_pilot.pipeline.stages.publish import publish
    from lunar_pilot.pipeline.stages.replay import replay
    from lunar_pilot.pipeline.stages.reproduce import reproduce
    from lunar_pilot.pipeline.stages.rl_finetune import rl_finetune
    from lunar_pilot.pipeline.stages.shield_eval import shield_eval
    from lunar_pilot.pipeline.stages.train_reader import train_reader
    from lunar_pilot.pipeline.stages.train_rl import train_rl

__all__ = [
    "Plant",
    "check",
    "compare",
    "dagger",
    "demo",
    "export",
    "finetune",
    "generate",
    "import_logs",
    "lab",
    "publish",
    "replay",
    "reproduce",
    "rl_finetune",
    "shield_eval",
    "train_reader",
    "train_rl",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.stages.{name}"), name)
