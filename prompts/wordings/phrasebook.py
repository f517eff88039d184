"""Phrases for one objective or setpoint: its sample wordings, extended with synonyms and common concepts."""

import random
import re
from collections.abc import Sequence
from enum import Enum, auto

from lunar_pilot.prompts.wordings import frames
from lunar_pilot.prompts.wordings.patterns import sample_phrase
from lunar_pilot.prompts.wordings.thesaurus import OBJECTIVE_CONCEPTS, SETPOINT_CONCEPTS, SYNONYMS, Concept
from lunar_pilot.prompts.wordings.vocabulary import (
    NEGATED_NUMBER,
    NUMBER,
    ObjectiveWordings,
    SetpointWordings,
    Vocabulary,
)

SYNONYM_CHANCE = 0.6  # for each phrase of a sample wording that has synonyms
CONCEPT_CHANCE = 0.6  # that an objective with a concept is worded by that, and not by a sample
IDIOM_CHANCE = 0.5  # that a concept is worded by an idiom
IDIOM_WEIGHTS = (4, 4, 1.5)  # of denials, paraphrases and reasons
NAME_CHANCE = 0.1  # that an objective is worded by its name
NEGATION = re.compile(r"\b(no|not|never|without|stop|quit|avoid|forget|ignore|dont)\b|n't")
_STATEMENT = re.compile(r"^(i|we|it|there|you|this|every)\b|\b(is|are|matters|counts)\b|'re\b|'s\b|[:=]")
_NOUN = re.compile(r"(the|an?|that|our|my|whichever) (?!.*\b(is|are) (?!on|in|at|to)|sooner)")
_ADVERB = re.compile(
    r"((very|really|more|nice and) )?(\w+ly|\w+ing|fast|\w+er|asap|pronto|in|with|without|at|as|on|flat out)\b"
)
_VERBS_LIKE_ADVERBS = re.compile(
    r"(fly|apply|supply|bring|swing|steer|veer|lower|hover|deliver|enter|power|cent(er|re))\b"
)
_SYNONYM_GROUPS = {
    phrase: group
    for line in SYNONYMS.split(";")
    for group in [[phrase.strip() for phrase in line.split(",")]]
    for phrase in group
}
_SYNONYM_PATTERN = re.compile(rf"\b({'|'.join(sorted(_SYNONYM_GROUPS, key=len, reverse=True))})\b")


class PhraseKind(Enum):
    NOUN = auto()  # "the left pad"
    ADVERB = auto()  # "as fast as you can"
    STATEMENT = auto()  # "we are late"
    COMMAND = auto()  # "climb to {}"


def classify_phrase(phrase: str) -> PhraseKind:
    """Guess the grammatical kind of `phrase`. A wrong guess only makes some training sentences ungrammatical."""
    if _NOUN.match(phrase):
        return PhraseKind.NOUN
    if _STATEMENT.search(phrase):
        return PhraseKind.STATEMENT
    is_adverb = _ADVERB.match(phrase) and not _VERBS_LIKE_ADVERBS.match(phrase)
    return PhraseKind.ADVERB if is_adverb else PhraseKind.COMMAND


def _assign_concepts(concepts: Sequence[Concept], wordings: dict[str, Sequence[str]]) -> dict[str, Concept]:
    """Give each concept to the one name that matches it best, or most of whose wordings do."""
    scores = {}
    for name, texts in wordings.items():
        for concept in concepts:
            trigger = re.compile(rf"\b(?:{concept.trigger})")
            match_count = sum(bool(trigger.search(text)) and not NEGATION.search(text) for text in texts)
            scores[name, concept] = 2 * bool(trigger.search(name.replace("_", " "))) + match_count / len(texts)
    return {
        name: concept
        for (name, concept), score in scores.items()
        if score >= 0.5
        and all(score > other for key, other in scores.items() if (key[0] == name) != (key[1] == concept))
    }


class Phrasebook:
    """Draws phrases from `vocabulary` with `rng`. A setpoint's phrase keeps its NUMBER or NEGATED_NUMBER."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        single_objectives = [objective for objective in vocabulary.objectives if len(objective.names) == 1]
        self._objective_concepts = _assign_concepts(
            OBJECTIVE_CONCEPTS, {objective.names[0]: objective.wordings for objective in single_objectives}
        )
        self._setpoint_concepts = _assign_concepts(
            SETPOINT_CONCEPTS, {setpoint.name: setpoint.wordings for setpoint in vocabulary.setpoints}
        )

    def _sample_declared(self, wordings: Sequence[str], rng: random.Random) -> str:
        def replace_phrase(match: re.Match[str]) -> str:
            return rng.choice(_SYNONYM_GROUPS[match[0]]) if rng.random() < SYNONYM_CHANCE else match[0]

        phrase = sample_phrase(rng.choice(wordings), rng)
        # A task with its own frames has listed its synonyms too.
        return phrase if self._vocabulary.noun_frames else _SYNONYM_PATTERN.sub(replace_phrase, phrase)

    def sample_objective_phrase(self, objective: ObjectiveWordings, rng: random.Random) -> str:
        """Draw a phrase of any kind."""
        concept = self._objective_concepts.get(objective.names[0])
        if len(objective.names) == 1 and rng.random() < NAME_CHANCE:
            name_frames = "{x}" if self._vocabulary.noun_frames and not concept else frames.NAME_FRAMES
            return sample_phrase(name_frames, rng).replace("{x}", sample_phrase(objective.labels, rng))
        if concept and rng.random() < CONCEPT_CHANCE + 0.2 * (len(objective.wordings) == 1):
            if (idioms := concept.idioms) and rng.random() < IDIOM_CHANCE:
                patterns = idioms.denials, idioms.paraphrases, idioms.reasons
                return sample_phrase(rng.choices(patterns, IDIOM_WEIGHTS)[0], rng)
            return sample_phrase(concept.wordings, rng)
        return self._sample_declared(objective.wordings, rng)

    def sample_objective_frame(self, objective: ObjectiveWordings, rng: random.Random) -> str | None:
        """Draw a command whose verb asks for `objective`, with {x} for a destination. None if it has no such verbs."""
        concept = self._objective_concepts.get(objective.names[0])
        return sample_phrase(concept.idioms.frames, rng) if concept and concept.idioms else None

    def sample_objective_label(self, objective: ObjectiveWordings, rng: random.Random) -> str:
        """Draw a short form, which can follow "not"."""
        phrase = self.sample_objective_phrase(objective, rng)
        is_short = classify_phrase(phrase) in (PhraseKind.NOUN, PhraseKind.ADVERB) and not NEGATION.search(phrase)
        if is_short and rng.random() < 0.7:
            return phrase
        concept = self._objective_concepts.get(objective.names[0])
        return sample_phrase(concept.labels if concept else objective.labels, rng)

    def make_command(self, phrase: str, rng: random.Random) -> str:
        """Put a verb before a noun phrase or an adverb."""
        kind = classify_phrase(phrase)
        if kind is PhraseKind.NOUN:
            has_own_frames = self._vocabulary.noun_frames and rng.random() < 0.55
            pattern = self._vocabulary.noun_frames if has_own_frames else frames.NOUN_FRAMES
            return sample_phrase(pattern, rng).replace("{x}", phrase)
        return sample_phrase(frames.ADVERB_FRAMES, rng).replace("{x}", phrase) if kind is PhraseKind.ADVERB else phrase

    def sample_setpoint_name(self, setpoint: SetpointWordings, rng: random.Random) -> str:
        concept = self._setpoint_concepts.get(setpoint.name)
        if concept and rng.random() < 0.6:
            return sample_phrase(concept.labels, rng)
        return re.sub(r"^target | (target|setpoint)$", "", setpoint.name.replace("_", " "))

    def sample_setpoint_phrase(self, setpoint: SetpointWordings, rng: random.Random) -> str:
        concept = self._setpoint_concepts.get(setpoint.name)
        has_own_unit = sum(other.unit == setpoint.unit for other in self._vocabulary.setpoints) == 1
        has_signs = any(NEGATED_NUMBER in wording for wording in setpoint.wordings)
        concept_weight = concept.wordings.count(NUMBER) ** 0.5 * 1.5 if concept else 0
        source = rng.choices(
            ("declared", "name", "unit", "concept"), (3 + 2 * has_signs, 3, 2 * has_own_unit, concept_weight)
        )[0]
        if source == "name":
            name = self.sample_setpoint_name(setpoint, rng)
            return sample_phrase(frames.SETPOINT_NAME_FRAMES, rng).replace("{name}", name)
        if source != "declared":
            return sample_phrase(
                concept.wordings if concept and source == "concept" else frames.SETPOINT_UNIT_FRAMES, rng
            )
        phrase = self._sample_declared(setpoint.wordings, rng)
        _, number, tail = re.split(r"(\{-?\})", phrase)
        if len(tail.split()) > 1 and rng.random() < 0.5:  # its words after the number identify the setpoint
            phrase = sample_phrase(frames.SETPOINT_UNIT_FRAMES, rng).replace(NUMBER, number + tail)
        return phrase
