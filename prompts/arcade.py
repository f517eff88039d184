"""The arcade task's built-in templates."""

from lunar_pilot.core.records import HINT
from lunar_pilot.prompts.template import Question, Slot, Template

TURNS = ("left", "hold", "right")
POWERS = ("off", "half", "full")
ACTION_NAMES = tuple(f"{turn} {power}" for turn in TURNS for power in POWERS)

# One question is shorter than two, and can't pair the best turn with the wrong throttle.
ONE_QUESTION = {"command": Question(instructions="Which turn and power?", criteria=ACTION_NAMES)}
PUBLISHED_QUESTIONS = {
    "tilt": Question(instructions="Which way to tilt?", criteria=TURNS),
    "engine": Question(instructions="How much engine?", criteria=POWERS),
}

MOTION = (
    Slot(field="altitude", text="altitude {} m", range=(-300, 750)),
    Slot(field="offset", text="pad offset {} m", range=(-1000, 1000)),
    Slot(field="vx", text="horizontal velocity {} m/s", range=(-40, 40)),
    Slot(field="vy", text="vertical velocity {} m/s", range=(-50, 30)),
    Slot(field="tilt", text="tilt {} degrees", range=(-180, 180)),
)
TELEMETRY = (*MOTION, Slot(field="fuel", text="fuel {}", range=(0, 100)))
# Three digits keep the vocabulary small, and spend them near zero, where the decisions are fine.
ESTIMATE = (
    *(slot.model_copy(update={"digits": 3, "decimals": 2 if slot.field in ("vx", "vy") else 1}) for slot in MOTION),
    Slot(field="engine", text="engine {}%", range=(20, 120), decimals=0),
    Slot(field="pad_width", text="pad width {} m", range=(16, 200), decimals=0),
)
GROUND = (
    Slot(field="ridge_clearance", text="above the ridge {} m", range=(-300, 750), decimals=0),
    Slot(field="clearance", text="above the ground ahead {} m", range=(-50, 100), decimals=0),
)
# For pretrained bases, which pay for every token: few words, and whole numbers that are one token each.
SHORT_MOTION = (
    Slot(field="vx", text="drifting right {}", negative="drifting left {}", range=(-30, 30), digits=2),
    Slot(field="vy", text="rising {}", negative="falling {}", range=(-30, 30), digits=2),
    Slot(field="tilt", text="leaning right {}", negative="leaning left {}", range=(-90, 90), decimals=0),
    Slot(field="engine", text="engine {}", range=(20, 120), decimals=-1),
)
SENTENCES = (
    Slot(field="altitude", text="Height {}", range=(0, 750), decimals=0, digits=2),
    Slot(field="offset", text="pad is {} left", negative="pad is {} right", range=(-400, 400), decimals=0, digits=2),
    *SHORT_MOTION,
)
INSTRUCTED = (
    Slot(field="x", text="Position {}", range=(0, 1000), decimals=-1),
    Slot(field="y", text="height {}", range=(0, 750), decimals=0, digits=2),
    *SHORT_MOTION,
    Slot(field="order", text="{}"),
)
MANNER_SLOT = Slot(field="manner", text="manner {}", choices=("standard", "quick", "thrifty"))
LAST_ACTION_SLOT = Slot(field="flown", text="flying {}", choices=ACTION_NAMES)
STEERING_SLOT = Slot(field="steering", text="steering {}%", range=(10, 120), decimals=0)
# rl-finetune's actor reads unclipped values, so its student must be able to read every clearance too.
FULL_RANGE_GROUND = (GROUND[0], GROUND[1].model_copy(update={"range": (-50, 750)}))
HINT_SLOT = Slot(field=HINT, text="requested {}", choices=ACTION_NAMES)

TEMPLATES = {
    name: Template(name=name, slots=slots, questions=questions)
    for name, slots, questions in (
        ("estimate", ESTIMATE, ONE_QUESTION),
        ("terrain", ESTIMATE + GROUND, ONE_QUESTION),
        ("robust", (*ESTIMATE, *FULL_RANGE_GROUND, STEERING_SLOT, LAST_ACTION_SLOT), ONE_QUESTION),
        ("manner", (*ESTIMATE, *GROUND, MANNER_SLOT), ONE_QUESTION),
        ("sentences", SENTENCES, ONE_QUESTION),
        ("instructed", INSTRUCTED, ONE_QUESTION),
        ("telemetry", TELEMETRY, PUBLISHED_QUESTIONS),
        ("hinted", (*TELEMETRY, HINT_SLOT), PUBLISHED_QUESTIONS),
        ("flown", (*TELEMETRY, LAST_ACTION_SLOT), PUBLISHED_QUESTIONS),
    )
}
