"""Facts to plant in text. None is worded as `hysparse eval` words them, since that judges the student."""

import itertools
import random
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

NOT_GIVEN = "not given"
_ALIKE = 0.2  # of keys, those that differ from another only at one end
_NOUNS = ("password", "port", "token", "serial number", "owner", "ticket", "checksum", "room", "version", "label")
# A statement, a question, and an answer up to its value.
_WORDINGS = (
    ("The {noun} of {key} is {value}.", "What is the {noun} of {key}?", "The {noun} of {key} is"),
    ("Note that {key} has the {noun} {value}.", "Which {noun} does {key} have?", "The {noun} of {key} is"),
    ("{key}: {noun} = {value}", "Tell me the {noun} that is given for {key}.", "The {noun} for {key} is"),
    ("We set the {noun} for {key} to {value} today.", "What was the {noun} for {key} set to?", "Its {noun} is"),
    ("# {noun} of {key} -> {value}", "Look up the {noun} of {key}.", "The {noun} of {key} is"),
    ("Remember: {key}'s {noun} is {value}.", "What is {key}'s {noun}?", "It is"),
    ('{{"name": "{key}", "{noun}": "{value}"}}', "Find the {noun} of {key}.", "The {noun} is"),
    ("{value} is the {noun} that {key} uses.", "What {noun} does {key} use?", "The {noun} that {key} uses is"),
)
_CHAINED = 0.15  # of facts, those that other names take over, each from the one before
_LINKS = (
    "{new} takes its {noun} from {old}.",
    "{new}.{noun} = {old}.{noun}",
    "The {noun} of {old} goes to {new}.",
    "let {new} := {old}",
)
_ABOUT_CHAINS = (
    ("Which names have the {noun} {value}?", "The {noun} {value} belongs to"),
    ("Trace {value}, and name all that get it.", "They are"),
)


class Fact(NamedTuple):
    statements: list[str]
    question: str
    lead: str  # of the answer
    value: str


def make_facts(rng: random.Random, count: int, words: Sequence[str]) -> list[Fact]:
    """Keys and values are made of `words` or at random. Facts share a few nouns, so only the key tells them apart."""

    def letters(alphabet: str, shortest: int, longest: int) -> str:
        return "".join(rng.choices(alphabet, k=rng.randint(shortest, longest)))

    spellings: list[Callable[[], str]] = [
        lambda: "-".join(rng.choices(words, k=2)),
        lambda: letters(string.ascii_lowercase, 5, 9),
        lambda: letters(string.hexdigits[:16], 8, 24),
        lambda: str(rng.randrange(10**3, 10 ** rng.randint(4, 9))),
    ]
    nouns, facts = rng.sample(_NOUNS, rng.randint(1, 3)), dict[str, Fact]()
    while len(facts) < count:
        parts = {"noun": rng.choice(nouns), "key": rng.choice(spellings[:2])()}
        if facts and rng.random() < _ALIKE:
            other, cut = rng.choice(list(facts)), rng.randint(2, 4)
            parts["key"] = rng.choice((other[:-cut] + parts["key"][-cut:], parts["key"][:cut] + other[cut:]))
        value = rng.choices(spellings, (1, 1, 1, 3))[0]()
        # Half of the questions are worded for another statement.
        stated, asked = rng.choices(_WORDINGS, k=2)
        wording = stated[0], *rng.choice((stated, asked))[1:]
        statement, question, lead = (each.format(**parts, value=value) for each in wording)
        fact = Fact([statement], question, lead, value)
        if rng.random() < _CHAINED:
            others = [rng.choice((str.lower, str.upper))(rng.choice(spellings[:2])()) for _ in range(rng.randint(1, 4))]
            fact = _chained(rng, fact, parts["noun"], [parts["key"], *others])
        facts[parts["key"]] = fact
    return list(facts.values())


def _chained(rng: random.Random, first: Fact, noun: str, names: list[str]) -> Fact:
    link = rng.choice(_LINKS)
    links = [link.format(noun=noun, old=old, new=new) for old, new in itertools.pairwise(names)]
    question, lead = (each.format(noun=noun, value=first.value) for each in rng.choice(_ABOUT_CHAINS))
    return Fact(first.statements + links, question, lead, ", ".join(names))
