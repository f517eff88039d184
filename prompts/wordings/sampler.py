"""Sentences that are generated from a task's wordings, for training a reader and for simulated episodes."""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from lunar_pilot.prompts.wordings.labels import LabelledSentence
from lunar_pilot.prompts.wordings.refusals import RefusalComposer
from lunar_pilot.prompts.wordings.requests import RequestComposer
from lunar_pilot.prompts.wordings.vocabulary import Vocabulary

KIND_FRACTIONS = (0.69, 0.07, 0.24)  # of requests, of sentences that can't be followed, and of irrelevant ones


def sample_training_sentences(vocabulary: Vocabulary, sentence_count: int, seed: int) -> list[LabelledSentence]:
    """Draw `sentence_count` labelled sentences."""
    rng = random.Random(seed)
    sentences = []
    for _ in range(sentence_count):
        composer = RefusalComposer(vocabulary, rng)
        samplers = composer.sample_request, composer.sample_unusable, composer.sample_irrelevant
        sentences.append(composer.finish_sentence(rng.choices(samplers, KIND_FRACTIONS)[0]()))
    return sentences


def sample_wording(
    vocabulary: Vocabulary, objectives: Sequence[str], setpoints: Mapping[str, float], rng: np.random.Generator
) -> str:
    """Draw a request, with no negation or correction, for the named `objectives` and the values in `setpoints`."""
    composer = RequestComposer(vocabulary, random.Random(int(rng.integers(2**63))))
    parts = [
        composer.request_objective(objective)
        for objective in vocabulary.objectives
        if len(objective.names) == 1 and objective.names[0] in objectives
    ]
    parts += [
        composer.request_setpoint(setpoint, setpoints[setpoint.name])
        for setpoint in vocabulary.setpoints
        if setpoint.name in setpoints
    ]
    return composer.finish_sentence(composer.join_parts(parts)).text
