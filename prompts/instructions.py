"""Sentences for the template `instructed`. Each is a frame with a pad, an objective, and perhaps an aside."""

from typing import Final

import numpy as np

from lunar_pilot.prompts.paraphrases import ASIDES, FRAMES, NOUNS, OBJECTIVE_PHRASES, PAD_PHRASES

OBJECTIVES: Final = ("quick", "thrifty")


def sample_instruction(split: str, pad: int, objective: str, rng: np.random.Generator) -> str:
    """Draw a sentence from the paraphrases of `split`, "training" or "unseen", that names `pad` and `objective`."""
    pools = FRAMES[split], PAD_PHRASES[split][pad], NOUNS[split], OBJECTIVE_PHRASES[split][OBJECTIVES.index(objective)]
    frame, pad_phrase, noun, objective_phrase = (pool[rng.integers(len(pool))] for pool in pools)
    sentence = frame.format(pad=pad_phrase.format(noun), manner=objective_phrase)
    if asides := ASIDES[split]:
        aside = asides[rng.integers(len(asides))]
        sentence = (sentence, sentence, f"{aside}, {sentence}", f"{sentence}, {aside}")[rng.integers(4)]
    return sentence[0].upper() + sentence[1:]
