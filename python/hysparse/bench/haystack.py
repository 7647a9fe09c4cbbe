"""Facts that the bundled model can look up, hidden in the source code of Python's standard library."""

import functools
import random
import string
import sysconfig
from dataclasses import dataclass
from pathlib import Path

NOUNS = ("code", "password", "port", "key", "token", "id", "owner", "version")


@dataclass(frozen=True)
class Fact:
    noun: str
    name: str
    value: str

    @classmethod
    def invent(cls, rng: random.Random) -> "Fact":
        name = rng.choices(string.ascii_lowercase, k=rng.randint(4, 9))
        value = rng.choices(string.ascii_lowercase + string.digits, k=rng.randint(4, 10))
        return cls(rng.choice(NOUNS), "".join(name), "".join(value))

    @property
    def sentence(self) -> str:
        return f"The {self.noun} for {self.name} is {self.value}."

    @property
    def question(self) -> str:
        return f"What is the {self.noun} for {self.name}?"


def hide(facts: list[Fact], length: int, rng: random.Random) -> str:
    """`length` ASCII characters, which are as many tokens of the bundled model, with each fact on a line of its own."""
    source = _source_code()
    filler = length - sum(len(fact.sentence) + 1 for fact in facts)
    if not 0 < filler <= len(source):
        raise ValueError(f"{length} characters are too few for the facts, or more than the standard library has")
    start = rng.randint(0, len(source) - filler)
    lines = source[start : start + filler].splitlines(keepends=True)
    for fact in facts:
        lines.insert(rng.randrange(len(lines)), fact.sentence + "\n")
    return "".join(lines)


@functools.cache
def _source_code() -> str:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(module.read_text("ascii", errors="ignore") for module in modules if not module.name.startswith("_"))
