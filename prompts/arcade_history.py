"""The arcade task's templates that show earlier steps in place of the onboard estimates."""

from lunar_pilot.prompts.arcade import ACTION_NAMES, ESTIMATE, GROUND, ONE_QUESTION
from lunar_pilot.prompts.history import HistoryFeature
from lunar_pilot.prompts.template import Slot, Template
from lunar_pilot.worlds.arcade.physics import NOOP_ACTION

WINDOW = 4  # samples. It reduces sensor noise by about as much, and still follows a fault within a second of thrust.
MAX_DELAY = 1  # steps


def _define_response(field_name: str, option: str, initial: float) -> HistoryFeature:
    """Average the change in `field_name` over the steps whose command includes `option`."""
    action_names = tuple(name for name in ACTION_NAMES if option in name.split())
    return HistoryFeature(
        change=field_name, after=action_names, window=WINDOW, initial=initial, delay=MAX_DELAY, delay_field="delay"
    )


# Each initial value is what a healthy, upright lander shows.
HISTORY = {
    "previous_action": HistoryFeature(action="action", initial=NOOP_ACTION),
    "vy_after_half": _define_response("vy", "half", 0.18),
    "vy_after_full": _define_response("vy", "full", 0.68),
    "tilt_after_left": _define_response("tilt", "left", -6),
    "tilt_after_right": _define_response("tilt", "right", 6),
}
ENGINE_RESPONSES = (
    *(slot for slot in ESTIMATE if slot.field != "engine"),
    Slot(field="previous_action", text="last command {}", choices=ACTION_NAMES),
    Slot(field="vy_after_half", text="half changed vertical velocity by {} m/s", range=(-0.4, 0.3), decimals=2),
    Slot(field="vy_after_full", text="full changed vertical velocity by {} m/s", range=(-0.4, 0.8), decimals=2),
)
# For a student that is trained in every scenario: a weak turn, delay, sensor noise and hills.
ALL_RESPONSES = (
    *ENGINE_RESPONSES,
    Slot(field="tilt_after_left", text="left changed tilt by {} degrees", range=(-7, 0)),
    Slot(field="tilt_after_right", text="right changed tilt by {} degrees", range=(0, 7)),
    Slot(field="delay", text="{}", choices=("no delay", "one step of delay")),
    Slot(field="noise", text="sensor noise {}", range=(0, 3)),
    *GROUND,
)

HISTORY_TEMPLATES = {
    name: Template(
        name=name,
        slots=slots,
        questions=ONE_QUESTION,
        history={slot.field: HISTORY[slot.field] for slot in slots if slot.field in HISTORY},
    )
    for name, slots in (("history", ENGINE_RESPONSES), ("history-terrain", ALL_RESPONSES))
}
