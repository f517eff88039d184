"""Sentences that ask for objectives and setpoints, with negations, corrections and politeness."""

import math
import random
import re
from functools import cache

from lunar_pilot.prompts.wordings import frames, irrelevant
from lunar_pilot.prompts.wordings.labels import INHERITED_TARGET, LabelledSentence, Role, SentenceBuilder, encode_target
from lunar_pilot.prompts.wordings.patterns import sample_phrase
from lunar_pilot.prompts.wordings.phrasebook import NEGATION, Phrasebook, PhraseKind, classify_phrase
from lunar_pilot.prompts.wordings.vocabulary import (
    NEGATED_NUMBER,
    NUMBER,
    ObjectiveWordings,
    SetpointWordings,
    Vocabulary,
)

PLACEHOLDER = re.compile(r"\{-?\}")
REDUCTION = re.compile(r"\b(less|little|least|minim\w+|cut|limit|reduce|lower your|lower the|low)\b")
REVISION_CHANCES = (0.45, 0.25, 0.15)  # that a part negates or corrects another value, in a request of 1, 2 or 3 parts
PART_COUNT_WEIGHTS = (5, 4, 0.7)
FUSED_REQUEST_CHANCE = 0.09  # that one verb asks for a manner and has a destination, as in "race to the left pad"
MAX_ATTEMPTS = 20  # to draw a phrase of a required kind


def round_setpoint(setpoint: SetpointWordings, value: float) -> float:
    """Round `value` to a hundredth of the setpoint's range or less, staying inside that range."""
    decimals = 2 - math.floor(math.log10(setpoint.high - setpoint.low))
    return min(max(round(value, decimals), setpoint.low), setpoint.high)


def _make_gerund(command: str) -> str:
    verb, separator, rest = command.partition(" ")
    return f"{re.sub(r'(?<=\w\w)e$', '', verb)}ing{separator}{rest}" if verb.isalpha() else command


def _get_tail(phrase: str) -> str:
    """Return the words after the number in a setpoint's phrase."""
    return PLACEHOLDER.split(phrase)[1]


@cache
def _get_phrasebook(vocabulary: Vocabulary) -> Phrasebook:
    return Phrasebook(vocabulary)


class RequestComposer:
    """Composes one sentence. The chances in its methods only set how common each form is in the training data."""

    def __init__(self, vocabulary: Vocabulary, rng: random.Random) -> None:
        self.vocabulary = vocabulary
        self.phrasebook = _get_phrasebook(vocabulary)
        self.rng = rng
        self.builder = SentenceBuilder()

    def draw_event(self, chance: float) -> bool:
        return self.rng.random() < chance

    def fill_frame(self, pattern: str, **parts: str) -> str:
        """Draw a frame from `pattern`, and put `parts` in its slots."""
        return re.sub(r"\{(\w+)\}", lambda match: parts.get(match[1], match[0]), sample_phrase(pattern, self.rng))

    def fill_revision(self, pattern: str, parts: dict[str, str], new: tuple[str, ...], old: tuple[str, ...]) -> str:
        """Like `fill_frame`, and record the parts that it uses as mentions of the objectives `new` or `old`."""
        frame = sample_phrase(pattern, self.rng)
        parts = parts | {"olding": _make_gerund(parts["old"])}
        for slot in parts.keys() & re.findall(r"\{(\w+)\}", frame):
            is_retracted = slot not in ("new", "n")
            self.builder.add_mention(parts[slot], old if is_retracted else new, is_retracted=is_retracted)
        return re.sub(r"\{(\w+)\}", lambda match: parts.get(match[1], match[0]), frame)

    def choose_revision_frames(self) -> str:
        choices = (frames.CORRECTION_FRAMES, frames.CONTRAST_FRAMES, frames.REPLACEMENT_FRAMES, frames.SHORT_FRAMES)
        return self.rng.choices(choices, (4, 4, 1.5, 1))[0]

    def choose_objective(self, group: str | None = None) -> ObjectiveWordings:
        objectives = [objective for objective in self.vocabulary.objectives if group in (None, objective.group)]
        return self.rng.choices(objectives, [len(objective.names) ** -3 for objective in objectives])[0]

    def list_rivals(self, objective: ObjectiveWordings) -> list[ObjectiveWordings]:
        return [
            other
            for other in self.vocabulary.objectives
            if other.group == objective.group and len(other.names) == 1 and other.names[0] not in objective.names
        ]

    def sample_command(self, objective: ObjectiveWordings) -> str:
        """Draw a command with no negation or reduction of its own, which can follow "don't"."""
        for _ in range(MAX_ATTEMPTS):
            phrase = self.phrasebook.sample_objective_phrase(objective, self.rng)
            command = self.phrasebook.make_command(phrase, self.rng)
            if classify_phrase(command) is PhraseKind.COMMAND and not (
                NEGATION.search(command) or REDUCTION.search(command)
            ):
                return command
        return f"use {sample_phrase(objective.labels, self.rng)}"

    def word_objective(self, objective: ObjectiveWordings) -> str:
        phrase = self.phrasebook.sample_objective_phrase(objective, self.rng)
        is_noun = classify_phrase(phrase) is PhraseKind.NOUN
        if self.draw_event(0.7 if is_noun else 0.25):
            return self.phrasebook.make_command(phrase, self.rng)
        return phrase.removeprefix("the ") if is_noun and self.draw_event(0.5) else phrase

    def retract_objective(self, objective: ObjectiveWordings) -> dict[str, str]:
        """Label `objective` as ruled out, and return a frame's parts for it."""
        if objective.opposite:
            self.builder.label.objectives.add(objective.opposite)
        else:
            self.builder.label.excluded.update(objective.names)
        return {"old": self.sample_command(objective), "o": self.phrasebook.sample_objective_label(objective, self.rng)}

    def request_objective(self, objective: ObjectiveWordings, revision_chance: float = 0) -> str:
        self.builder.label.objectives.update(objective.names)
        phrase = self.word_objective(objective)
        rivals = self.list_rivals(objective)
        if not (rivals and self.draw_event(revision_chance)):
            self.builder.add_mention(phrase, objective.names, is_retracted=False)
            return phrase
        rival = self.rng.choice(rivals)
        parts = self.retract_objective(rival)
        pattern = frames.NEGATIONS if objective.opposite and self.draw_event(0.3) else self.choose_revision_frames()
        if pattern is frames.CORRECTION_FRAMES and self.draw_event(0.4):
            parts["old"] = parts["o"]
        parts |= {"new": phrase, "n": self.phrasebook.sample_objective_label(objective, self.rng)}
        return self.fill_revision(pattern, parts, objective.names, rival.names)

    def sample_value(self, setpoint: SetpointWordings) -> float:
        return round_setpoint(setpoint, self.rng.uniform(setpoint.low, setpoint.high))

    def insert_value(
        self, phrase: str, setpoint: SetpointWordings, role: Role, value: float | None = None, target: int | None = None
    ) -> str:
        """Put `value`, or any value, in `phrase`. `target` defaults to the one that `phrase` words."""
        value = self.sample_value(setpoint) if value is None else value
        is_negated = NEGATED_NUMBER in phrase
        if target is None and role in (Role.VALUE, Role.RETRACTED):
            target = encode_target(self.vocabulary.setpoints.index(setpoint), is_negated=is_negated)
        text = f"{abs(value) if is_negated else value:.10g} {setpoint.unit * self.draw_event(0.8)}".strip()
        number = sample_phrase(frames.NUMBER_FRAMES, self.rng) if self.draw_event(0.1) else NUMBER
        return PLACEHOLDER.sub(number.replace(NUMBER, self.builder.mark_quantity(text, role, target)), phrase)

    def _sample_signed_phrase(self, setpoint: SetpointWordings, value: float | None) -> str:
        """Draw a phrase. If words give the sign, as "left" and "right" do, they must agree with `value`."""
        has_signs = any(NEGATED_NUMBER in wording for wording in setpoint.wordings)
        for _ in range(MAX_ATTEMPTS):
            phrase = self.phrasebook.sample_setpoint_phrase(setpoint, self.rng)
            if value is None or not has_signs:
                return phrase
            if value < 0 if NEGATED_NUMBER in phrase else value >= 0 or not _get_tail(phrase):
                return phrase
        return f"{setpoint.name} {NUMBER}"

    def request_setpoint(
        self, setpoint: SetpointWordings, value: float | None = None, revision_chance: float = 0
    ) -> str:
        """Word `value`, or any value. Only a sentence for any value may revise another one."""
        phrase = self._sample_signed_phrase(setpoint, value)
        if value is not None or not self.draw_event(revision_chance):
            return self.insert_value(phrase, setpoint, Role.VALUE, value)
        other_phrase = self._sample_signed_phrase(setpoint, None)
        has_other_sign = (NEGATED_NUMBER in phrase) != (NEGATED_NUMBER in other_phrase)
        if has_other_sign and _get_tail(phrase) and _get_tail(other_phrase) and self.draw_event(0.5):
            return self._revise_direction(setpoint, phrase, other_phrase)
        if self.draw_event(0.12):
            name = self.phrasebook.sample_setpoint_name(setpoint, self.rng)
            new, old = (self.insert_value(NUMBER, setpoint, role) for role in (Role.VALUE, Role.RETRACTED))
            return self.fill_revision(
                frames.NAMED_REVISION_FRAMES.replace("{name}", name), {"n": new, "old": old}, (), ()
            )
        frame = sample_phrase(self.choose_revision_frames(), self.rng)
        parts = {
            "new": self.insert_value(phrase, setpoint, Role.VALUE),
            "old": self.insert_value(other_phrase, setpoint, Role.RETRACTED),
            "n": self._shorten_phrase(setpoint, phrase, Role.VALUE),
            "o": self._shorten_phrase(setpoint, other_phrase, Role.RETRACTED),
        }
        if "{old}" in frame and self.draw_event(0.25):
            generic_phrase = sample_phrase(frames.SETPOINT_UNIT_FRAMES, self.rng)
            parts["new"] = self.insert_value(generic_phrase, setpoint, Role.VALUE, target=INHERITED_TARGET)
        elif not ("{new}" in frame or "{old" in frame):  # one part must identify the setpoint
            parts |= {"o": parts["old"]} if self.draw_event(0.5) else {"n": parts["new"]}
        return self.fill_revision(frame, parts, (), ())

    def _shorten_phrase(self, setpoint: SetpointWordings, phrase: str, role: Role) -> str:
        """Word a value with only the words after the number in `phrase`, or with none."""
        if len(_get_tail(phrase).split()) and self.draw_event(0.55):
            number = NEGATED_NUMBER if NEGATED_NUMBER in phrase else NUMBER
            tail = _get_tail(phrase)
            return self.insert_value(
                number + (tail.partition(" of ")[0] or tail if self.draw_event(0.2) else tail), setpoint, role
            )
        return self.insert_value(NUMBER, setpoint, role, target=INHERITED_TARGET)

    def _revise_direction(self, setpoint: SetpointWordings, phrase: str, other_phrase: str) -> str:
        """Word a revision that repeats no number, as in "1 m left of centre, sorry, right"."""
        is_correction = self.draw_event(0.5)
        first_phrase, second_phrase = (other_phrase, phrase) if is_correction else (phrase, other_phrase)
        direction = _get_tail(second_phrase)
        direction = (direction.partition(" of ")[0] if self.draw_event(0.5) else direction).strip()
        self.builder.add_mention(_get_tail(first_phrase).strip() if is_correction else direction, (), is_retracted=True)
        marker = f"{sample_phrase(frames.CORRECTION_MARKERS, self.rng)}," if is_correction else "not"
        target = encode_target(self.vocabulary.setpoints.index(setpoint), is_negated=NEGATED_NUMBER in phrase)
        return f"{self.insert_value(first_phrase, setpoint, Role.VALUE, target=target)}, {marker} {direction}"

    def _attach_adverb(self, clause: str, adverb: str) -> str:
        verb, _, rest = clause.partition(" ")
        return self.rng.choices((f"{clause} {adverb}", f"{adverb} {clause}", f"{verb} {adverb} {rest}"), (5, 2, 1))[0]

    def _join_two_parts(self, first: str, second: str) -> str:
        """`second` may go at the `~` of `first`, which puts it between a request and its correction."""
        head, marker, tail = first.partition("~")
        if marker and "~" not in second and self.draw_event(0.5):
            return self._join_two_parts(head, second) + tail
        if "~" not in first + second and self.draw_event(0.65):
            if classify_phrase(second) is PhraseKind.ADVERB:
                return self._attach_adverb(first, second)
            if classify_phrase(first) is PhraseKind.ADVERB:
                return self._attach_adverb(second, first)
        first, second = (first, second) if self.draw_event(0.5) else (second, first)
        return self.fill_frame(frames.JOINERS, x=first, y=second)

    def _sample_aside(self) -> str:
        own_asides = self.vocabulary.asides or frames.ASIDES
        return sample_phrase(
            self.rng.choices((frames.ASIDES, own_asides, irrelevant.STATEMENTS), (4, 2, 2))[0], self.rng
        )

    def join_parts(self, parts: list[str]) -> str:
        """Join requests in a random order, and add politeness and remarks."""
        rng = self.rng
        text, *others = sorted(parts, key=lambda part: "~" not in part)
        for part in others:
            text = self._join_two_parts(text, part)
        if classify_phrase(text) is PhraseKind.COMMAND and not NEGATION.match(text) and self.draw_event(0.25):
            text = f"{sample_phrase(frames.REQUEST_PREFIXES, rng)} {text}"
        if self.draw_event(0.15):
            text = f"{text}{rng.choice((',', ''))} {sample_phrase(frames.REQUEST_SUFFIXES, rng)}"
        if self.draw_event(0.2):
            aside = self._sample_aside()
            if classify_phrase(aside) is PhraseKind.STATEMENT and self.draw_event(0.3):
                return f"{text}{rng.choice((',', '.', ' because'))} {aside}"
            return f"{aside}{rng.choice((',', ',', '.', ':', ', so', '!'))} {text}"
        return text

    def _word_destination(self, other_group: str) -> str | None:
        """Word a setpoint's value, or an objective outside `other_group`, as a noun phrase. None if none was drawn."""
        objective = self.choose_objective()
        if objective.group != other_group:
            phrase = self.phrasebook.sample_objective_label(objective, self.rng)
            if classify_phrase(phrase) is PhraseKind.NOUN:
                self.builder.label.objectives.update(objective.names)
                self.builder.add_mention(phrase, objective.names, is_retracted=False)
                return phrase
        if not self.vocabulary.setpoints:
            return None
        setpoint = self.rng.choice(self.vocabulary.setpoints)
        phrase = self._sample_signed_phrase(setpoint, None)
        if len(_get_tail(phrase).split()) > 1:  # its words after the number identify the setpoint
            phrase = (NEGATED_NUMBER if NEGATED_NUMBER in phrase else NUMBER) + _get_tail(phrase)
        else:
            name = self.phrasebook.sample_setpoint_name(setpoint, self.rng)
            phrase = self.fill_frame("{name} {} | a {name} of {} | {} {name}", name=name)
        return self.insert_value(phrase, setpoint, Role.VALUE)

    def _word_fused_request(self) -> str | None:
        """Word a command whose verb asks for one objective, and whose object for another. None if none was drawn."""
        for _ in range(MAX_ATTEMPTS):
            objective = self.choose_objective()
            frame = self.phrasebook.sample_objective_frame(objective, self.rng)
            if frame and (destination := self._word_destination(objective.group)):
                self.builder.label.objectives.update(objective.names)
                for words in filter(None, (part.strip(" ,") for part in frame.split("{x}"))):
                    self.builder.add_mention(words, objective.names, is_retracted=False)
                return frame.replace("{x}", destination)
        return None

    def sample_request(self) -> str:
        """Word a request for one to three objectives and setpoints."""
        if (
            self.vocabulary.objectives
            and self.draw_event(FUSED_REQUEST_CHANCE)
            and (text := self._word_fused_request())
        ):
            return self.join_parts([text])
        groups = dict.fromkeys(objective.group for objective in self.vocabulary.objectives)
        targets: list[str | SetpointWordings] = [*groups, *self.vocabulary.setpoints]
        part_count = min(len(targets), self.rng.choices((1, 2, 3), PART_COUNT_WEIGHTS)[0])
        # A group with many objectives is chosen more often.
        sizes = [sum(item.group == target for item in self.vocabulary.objectives) or 4 for target in targets]
        chosen = sorted(zip(targets, sizes, strict=True), key=lambda pair: self.rng.expovariate(pair[1] ** 0.5))
        parts = [
            self.request_objective(self.choose_objective(target), REVISION_CHANCES[part_count - 1])
            if isinstance(target, str)
            else self.request_setpoint(target, None, REVISION_CHANCES[part_count - 1])
            for target, _ in chosen[:part_count]
        ]
        return self.join_parts(parts)

    def insert_counts(self, text: str, role: Role) -> str:
        """Put a whole number in each slot {count}."""
        return re.sub(r"\{count\}", lambda _: self.builder.mark_quantity(str(self.rng.randint(2, 60)), role), text)

    def finish_sentence(self, text: str) -> LabelledSentence:
        text = re.sub(r" (?=[,.;:!?])", "", " ".join(self.insert_counts(text, Role.REMARK).replace("~", "").split()))
        is_question = re.match(r"(can|could|would|will|shall|how about|what about|why don't)\b", text)
        ending = self.rng.choice(("", "?", "?") if is_question else ("", "", "", "", ".", ".", "!"))
        return self.builder.finish_sentence(text if text.endswith(("?", ".")) else text + ending)
