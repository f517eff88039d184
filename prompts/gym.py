"""The gym task's built-in templates."""

from lunar_pilot.core.records import HINT
from lunar_pilot.prompts.history import HistoryFeature
from lunar_pilot.prompts.template import Question, Slot, Template
from lunar_pilot.worlds.gym.conditions import ACTION_NAMES

QUESTION = {"engine": Question(instructions="Which engine?", criteria=ACTION_NAMES)}
TELEMETRY = (
    Slot(field="altitude", text="altitude {} m", range=(-2, 20), decimals=2, digits=3),
    Slot(field="offset", text="pad offset {} m", range=(-10, 10), decimals=2),
    Slot(field="vx", text="horizontal velocity {} m/s", range=(-10, 10), decimals=2),
    Slot(field="vy", text="vertical velocity {} m/s", range=(-10, 10), decimals=2),
    Slot(field="tilt", text="tilt {} rad", range=(-2, 2), decimals=3, digits=3),
    Slot(field="spin", text="spin {} rad/s", range=(-4, 4), decimals=2),
    Slot(field="legs", text="{} down", choices=("no leg", "first leg", "second leg", "both legs")),
)
ESTIMATES = (
    Slot(field="engine", text="engine {}%", range=(30, 100), decimals=0),
    Slot(field="wind", text="wind {} m/s2", range=(-5, 5)),
)
# The main engine's thrust varies by a quarter from step to step, so one step says little about a fault.
HISTORY = {
    "vy_after_main": HistoryFeature(change="vy", after=("main",), window=16, initial=0.15),
    "vx_after_coast": HistoryFeature(change="vx", after=("coast",), window=8, initial=0),
}
RESPONSES = (
    Slot(field="vy_after_main", text="main changed vertical velocity by {} m/s", range=(-0.1, 0.25), decimals=3),
    Slot(field="vx_after_coast", text="coast changed horizontal velocity by {} m/s", range=(-0.1, 0.1), decimals=3),
)

TEMPLATES = {
    name: Template(name=name, slots=slots, questions=QUESTION, history=history)
    for name, slots, history in (
        ("estimate", TELEMETRY + ESTIMATES, {}),
        ("history", TELEMETRY + RESPONSES, HISTORY),
        ("telemetry", TELEMETRY, {}),
        ("hinted", (*TELEMETRY, Slot(field=HINT, text="requested {}", choices=ACTION_NAMES)), {}),
    )
}
