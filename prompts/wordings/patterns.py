"""Patterns of phrases. `(a | b)` stands for either text, groups nest, and a pattern is itself a group."""

import random
import re
from functools import cache

type _Alternatives = list[list[str | _Alternatives]]


@cache
def parse_pattern(pattern: str) -> _Alternatives:
    """Return the alternatives of `pattern`, or raise ValueError if its parentheses are unbalanced."""
    stack: list[_Alternatives] = [[[]]]
    for token in re.split(r"\s*(\|)\s*|([()])", " ".join(pattern.split())):
        if token == "(":
            group: _Alternatives = [[]]
            stack[-1][-1].append(group)
            stack.append(group)
        elif token == ")":
            stack.pop()
            if not stack:
                break
        elif token == "|":
            stack[-1].append([])
        elif token:
            stack[-1][-1].append(token)
    if len(stack) != 1:
        raise ValueError(f"the parentheses of {pattern!r} are unbalanced")
    return stack[0]


def _sample_alternative(alternatives: _Alternatives, rng: random.Random) -> str:
    parts = rng.choice(alternatives)
    return "".join(part if isinstance(part, str) else f" {_sample_alternative(part, rng)}" for part in parts)


def sample_phrase(pattern: str, rng: random.Random) -> str:
    """Draw one text that `pattern` stands for. The alternatives of each group are equally likely."""
    return re.sub(r" (?=[,.;:!?'])", "", " ".join(_sample_alternative(parse_pattern(pattern), rng).split()))
