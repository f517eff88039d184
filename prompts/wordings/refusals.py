"""Sentences that must be refused: those that can't be followed, near misses, and irrelevant ones."""

import re
import string

from lunar_pilot.prompts.wordings import frames, irrelevant
from lunar_pilot.prompts.wordings.labels import INHERITED_TARGET, Role
from lunar_pilot.prompts.wordings.patterns import sample_phrase
from lunar_pilot.prompts.wordings.phrasebook import PhraseKind, classify_phrase
from lunar_pilot.prompts.wordings.requests import PLACEHOLDER, RequestComposer
from lunar_pilot.prompts.wordings.vocabulary import NUMBER, SetpointWordings


class RefusalComposer(RequestComposer):
    def _word_exclusion(self) -> str:
        """Word a sentence that only rules objectives out, or that asks for two which exclude each other."""
        rng = self.rng
        objective = self.choose_objective()
        rivals = self.list_rivals(objective)
        if objective.opposite or not rivals or self.draw_event(0.35):
            pattern = f"{frames.NEGATIONS} | ({frames.OBJECTIONS})"
            return self.fill_revision(pattern, self.retract_objective(objective), (), objective.names)
        rival, *others = rng.sample(rivals, len(rivals))
        rival_label = self.phrasebook.sample_objective_label(rival, rng)
        is_choice = self.draw_event(0.45)
        self.builder.add_mention(rival_label, rival.names, is_retracted=not is_choice)
        if is_choice:
            self.builder.label.objectives.update(rival.names)
            return self.fill_frame(frames.ALTERNATIVE_FRAMES, x=self.request_objective(objective), p=rival_label)
        self.builder.label.excluded.update(rival.names)
        parts = self.retract_objective(objective)
        text = self.fill_revision(frames.DOUBLE_NEGATION_FRAMES, parts, (), objective.names).replace("{p}", rival_label)
        if others and self.draw_event(0.3):
            return f"{text}{rng.choice((',', ', but', '.'))} {self.request_objective(others[0])}"
        return text

    def _word_change(self, setpoint: SetpointWordings, phrase: str, name: str) -> str:
        if re.search(r"^\w+ (up |down )?to \{\}$", phrase) and self.draw_event(0.8):
            phrase = phrase.replace("to {}", self.rng.choice(("by {}", "by {}", "another {}", "{} more")))
        else:
            phrase = self.fill_frame(frames.RELATIVE_FRAMES, name=name)
        return self.insert_value(phrase, setpoint, Role.RELATIVE)

    def _word_unusable_value(self) -> str:
        """Word a change, a limit, a negation, a delay, a quantity of another kind, or a choice."""
        rng = self.rng
        setpoint = rng.choice(self.vocabulary.setpoints)
        name = self.phrasebook.sample_setpoint_name(setpoint, rng)
        phrase = self.phrasebook.sample_setpoint_phrase(setpoint, rng)
        match rng.choice(("change", "change", "limit", "negation", "delay", "unit", "choice")):
            case "change":
                return self._word_change(setpoint, phrase, name)
            case "limit":
                return self.insert_value(self.fill_frame(frames.BOUND_FRAMES, name=name), setpoint, Role.UNUSABLE)
            case "negation":
                old = self.insert_value(phrase, setpoint, Role.RETRACTED)
                short = self.insert_value(NUMBER, setpoint, Role.RETRACTED, target=INHERITED_TARGET)
                return self.fill_revision(frames.NEGATIONS, {"old": old, "o": short}, (), ())
            case "delay":
                text = self.fill_frame(frames.DELAY_FRAMES, x=self.request_setpoint(setpoint))
                return self.insert_counts(text, Role.UNUSABLE)
            case "unit":
                unit = sample_phrase(irrelevant.OTHER_UNITS if self.draw_event(0.6) else f"({irrelevant.NOUNS})s", rng)
                self.builder.label.other_unit = unit
                return PLACEHOLDER.sub(self.builder.mark_quantity(f"2 {unit}", Role.UNUSABLE), phrase)
        first, second = (self.insert_value(NUMBER, setpoint, Role.UNUSABLE) for _ in range(2))
        return PLACEHOLDER.sub(self.fill_frame(frames.CHOICE_FRAMES, x=first, y=second), phrase)

    def sample_unusable(self) -> str:
        """Word a sentence about the task that can't be followed."""
        is_value = self.vocabulary.setpoints and (not self.vocabulary.objectives or self.draw_event(0.85))
        return self.join_parts([self._word_unusable_value() if is_value else self._word_exclusion()])

    def _word_setpoint_near_miss(self) -> str:
        rng = self.rng
        setpoint = rng.choice(self.vocabulary.setpoints)
        phrase = self.phrasebook.sample_setpoint_phrase(setpoint, rng)
        options = (
            sample_phrase(irrelevant.SENTENCES_WITH_QUANTITY, rng),
            self.fill_frame(frames.VAGUE_FRAMES, name=self.phrasebook.sample_setpoint_name(setpoint, rng)),
            self.fill_frame(frames.QUESTION_FRAMES, x=phrase),
            PLACEHOLDER.sub(rng.choice(("", f"the {sample_phrase(irrelevant.NOUNS, rng)}")), phrase),
        )
        return self.insert_value(rng.choices(options, (7, 1.5, 1, 0.7))[0], setpoint, Role.UNUSABLE)

    def _word_objective_near_miss(self) -> str:
        objective = self.choose_objective()
        label = self.phrasebook.sample_objective_label(objective, self.rng)
        if self.draw_event(0.25):
            return self.fill_frame(frames.QUESTION_FRAMES, x=self.sample_command(objective))
        if classify_phrase(label) is PhraseKind.NOUN:
            return self.fill_frame(frames.NOUN_QUESTION_FRAMES, x=label)
        command = sample_phrase(irrelevant.COMMANDS, self.rng)
        if self.draw_event(0.3):
            return self.fill_frame("{x}(, | and) {y} | {y}(, | and) {x}", x=command, y=self.word_objective(objective))
        return self.fill_frame("{x} {y} | {x}(, |) {y} | {y} {x}", x=command, y=label)

    def _word_near_miss(self) -> str:
        """Word a sentence that has the task's words or units, and is no instruction."""
        vocabulary = self.vocabulary
        if vocabulary.irrelevant and self.draw_event(0.6 if vocabulary.noun_frames else 0.2):
            return sample_phrase(self.rng.choice(vocabulary.irrelevant), self.rng)
        if vocabulary.setpoints and (not vocabulary.objectives or self.draw_event(0.7)):
            return self._word_setpoint_near_miss()
        return self._word_objective_near_miss()

    def _word_unrelated(self) -> str:
        rng = self.rng
        if self.draw_event(0.04):
            lengths = [rng.randint(2, 7) for _ in range(rng.randint(1, 4))]
            return " ".join("".join(rng.choices(string.ascii_lowercase, k=length)) for length in lengths)
        if self.draw_event(0.5):
            return sample_phrase(irrelevant.SENTENCES if self.draw_event(0.85) else frames.ASIDES, rng)
        new, old = (sample_phrase(irrelevant.COMMANDS, rng) for _ in range(2))
        nouns = {slot: f"the {sample_phrase(irrelevant.NOUNS, rng)}" for slot in ("n", "o")}
        if self.draw_event(0.25):
            return self.fill_revision(self.choose_revision_frames(), {"new": new, "old": old, **nouns}, (), ())
        return new

    def sample_irrelevant(self) -> str:
        """Word a sentence that is no instruction for the task."""
        text = self._word_near_miss() if self.draw_event(0.58) else self._word_unrelated()
        self.builder.discard_labels()
        text = self.insert_counts(text, Role.UNUSABLE)
        return self.join_parts([text]) if self.draw_event(0.5) else text
