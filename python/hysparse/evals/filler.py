"""Seeded words and text to hide answers in."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_SENTENCE_PARTS = [
    ["The", "One", "Another", "That", "Every", "Some"],
    ["old", "quiet", "red", "narrow", "patient", "distant", "heavy", "bright", "wet", "clever", "tired", "small"],
    ["farmer", "river", "engine", "teacher", "fox", "sailor", "window", "baker", "storm", "child", "clock", "train"],
    ["follows", "watches", "carries", "forgets", "paints", "finds", "passes", "wakes", "hides", "greets", "circles"],
    ["a", "the", "our", "their"],
    ["harbour", "meadow", "letter", "ladder", "market", "bridge", "lantern", "orchard", "tower", "kitchen", "road"],
    ["at dawn.", "in winter.", "once more.", "by night.", "with care.", "all day.", "in silence.", "too late."],
]


@dataclass
class Draft:
    """What a generator works from."""

    rng: random.Random
    size: int  # characters of the part that grows with the length
    depth: float
    text: str = ""  # the user's filler

    def prose(self) -> list[str]:
        """Lines of the user's text, or else of made-up sentences."""
        if not self.text:
            return self.lines(lambda: sentence(self.rng))
        start = self.rng.randrange(len(self.text))
        repeated = self.text * ((start + self.size) // len(self.text) + 1)
        return repeated[start : start + self.size].replace(". ", ".\n").split("\n")

    def lines(self, make: Callable[[], str]) -> list[str]:
        lines, size = [], 0
        while size < self.size:
            lines.append(make())
            size += len(lines[-1]) + 1
        return lines


def sentence(rng: random.Random) -> str:
    return " ".join(map(rng.choice, _SENTENCE_PARTS))


def word(rng: random.Random) -> str:
    """All are equally long, so none holds another."""
    return "".join(rng.choices(_SYLLABLES, k=4))


def distinct(make: Callable[[], str]) -> Callable[[], str]:
    seen: set[str] = set()

    def unseen() -> str:
        while (value := make()) in seen:
            pass
        seen.add(value)
        return value

    return unseen


def scatter(lines: list[str], placed: Iterable[tuple[float, str]]) -> str:
    """Puts each line of `placed` at its depth."""
    count = len(lines)
    for depth, line in sorted(placed, reverse=True):
        lines.insert(round(depth * count), line)
    return "\n".join(lines)
