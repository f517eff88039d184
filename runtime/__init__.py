"""From a name or a checkpoint to a running controller. Each name is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lunar_pilot.core.controller import Controller, StepInfo
    from lunar_pilot.core.instructions import InstructionRefusedError
    from lunar_pilot.runtime.loading import load_controller
    from lunar_pilot.runtime.shield_wrapper import ShieldWrapper

__all__ = ["Controller", "InstructionRefusedError", "ShieldWrapper", "StepInfo", "load_controller"]

_MODULES = {
    "Controller": "core.controller",
    "InstructionRefusedError": "core.instructions",
    "StepInfo": "core.controller",
    "load_controller": "runtime.loading",
    "ShieldWrapper": "runtime.shield_wrapper",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"lunar_pilot.{_MODULES[name]}"), name)
