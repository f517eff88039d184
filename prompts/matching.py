"""Matching a template's options to a task's actions by name."""

from collections.abc import Sequence
from itertools import permutations, product
from pathlib import Path
from typing import Any

from lunar_pilot.core.actions import ActionCodec, MultiDiscreteCodec
from lunar_pilot.core.errors import InputError
from lunar_pilot.prompts.template import Question

MAX_QUESTIONS = 6  # that together name one discrete action: six questions already give 64 actions


def normalize_action_name(name: str) -> str:
    return " ".join(name.replace("_", " ").replace("-", "\N{MINUS SIGN}").lower().split())


def _sort_options(question: Question, option_names: Sequence[str]) -> Question:
    """Put the options in the order of `option_names`, which holds each one's normalised name once."""
    meanings = [normalize_action_name(meaning) for meaning in question.get_meanings()]
    order = [meanings.index(name) for name in option_names]
    update: dict[str, Any] = {"criteria": tuple(question.criteria[index] for index in order)}
    if question.actions:
        update["actions"] = tuple(question.actions[index] for index in order)
    return question.model_copy(update=update)


def _match_discrete(questions: dict[str, Question], action_names: Sequence[str]) -> dict[str, Question] | None:
    expected = [normalize_action_name(name) for name in action_names]
    for order in permutations(questions) if len(questions) <= MAX_QUESTIONS else ():
        meanings = [list(map(normalize_action_name, questions[name].get_meanings())) for name in order]
        answers_by_action = {" ".join(answers): answers for answers in product(*meanings)}
        if sorted(answers_by_action) != sorted(expected):
            continue
        answers = [answers_by_action[name] for name in expected]
        option_orders = [list(dict.fromkeys(column)) for column in zip(*answers, strict=True)]
        if list(product(*option_orders)) == answers:
            return {
                name: _sort_options(questions[name], names) for name, names in zip(order, option_orders, strict=True)
            }
    return None


def _match_parts(questions: dict[str, Question], codec: MultiDiscreteCodec) -> dict[str, Question] | None:
    questions_by_part = {normalize_action_name(name): question for name, question in questions.items()}
    matched: dict[str, Question] = {}
    for part, option_names in zip(codec.names, codec.option_names, strict=True):
        question = questions_by_part.pop(normalize_action_name(part), None)
        if question is None or not (single := _match_discrete({part: question}, option_names)):
            return None
        matched |= single
    return None if questions_by_part else matched


def match_questions(questions: dict[str, Question], codec: ActionCodec) -> dict[str, Question] | None:
    """Reorder `questions` and their options so that they count through the discrete actions of `codec`.

    Returns:
        The reordered questions, or None if their options do not name exactly those actions.
    """
    if isinstance(codec, MultiDiscreteCodec):
        return _match_parts(questions, codec)
    return _match_discrete(questions, codec.names)


def require_matching_questions(questions: dict[str, Question], codec: ActionCodec, source: Path) -> dict[str, Question]:
    """Like `match_questions`, but raise an InputError that names the file `source`."""
    if matched := match_questions(questions, codec):
        return matched
    actual = " and ".join(f"[{', '.join(question.get_meanings())}]" for question in questions.values())
    expected = ", ".join(codec.names)
    if isinstance(codec, MultiDiscreteCodec):
        parts = zip(codec.names, codec.option_names, strict=True)
        expected = " and ".join(f"{part} [{', '.join(option_names)}]" for part, option_names in parts)
    raise InputError(
        f"{source}: the options {actual} do not name the actions {expected}: use those names, or give each question"
        " `actions`, a list with the name that each of its options stands for"
    )
