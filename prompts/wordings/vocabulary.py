"""What a task's instructions can say: its objectives and setpoints, each with sample wordings."""

from pydantic import Field

from lunar_pilot.core.validation import Record

NUMBER = "{}"  # in a setpoint's wording: the number with its unit
NEGATED_NUMBER = "{-}"  # the same, where the setpoint is the negative of that number


class ObjectiveWordings(Record, frozen=True):
    """Each text is a pattern of `prompts/wordings/patterns.py`."""

    names: tuple[str, ...]  # of the objectives that these wordings ask for together
    group: str  # objectives of one group replace each other
    wordings: tuple[str, ...] = Field(min_length=1)
    labels: str  # its shortest names, as in "left, not right"
    opposite: str | None = None  # the only alternative, which a negation of this objective asks for


class SetpointWordings(Record, frozen=True):
    name: str
    unit: str
    low: float
    high: float
    wordings: tuple[str, ...] = Field(min_length=1)


class Vocabulary(Record, frozen=True):
    objectives: tuple[ObjectiveWordings, ...] = ()
    setpoints: tuple[SetpointWordings, ...] = ()
    irrelevant: tuple[str, ...] = ()  # sentences to refuse, besides the built-in ones
    noun_frames: str = ""  # commands with {x} for a wording that is a noun phrase, besides the built-in ones
    asides: str = ""  # remarks that may accompany an instruction, besides the built-in ones

    @property
    def objective_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for objective in self.objectives for name in objective.names))
