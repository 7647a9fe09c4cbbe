"""Kinds of question for the bundled model. They share no code with the generator of its training data."""

import random
import string
from collections.abc import Callable
from dataclasses import replace

from hysparse.bench.haystack import NOUNS, Fact

Quiz = tuple[list[Fact], dict[str, str]]  # the facts to hide, and the answer to each question
FACTS = 8
ABSENT = "not found"
WORDS = (
    *("billing", "search", "auth", "gateway", "payments", "redis", "staging", "prod", "api", "web", "db", "cache"),
    *("alice", "bob", "nakamura", "atlas", "orion", "falcon", "kafka", "mail", "backup", "metrics", "eu", "west"),
)
NAMES = ("{a}", "{A}", "{U}", "{a}-{b}", "{A}-{B}", "{a}_{b}", "{A}{B}", "{a}.{b}", "{a}{n}", "{U}-{n}", "{a}-{b}-{n}")
VALUES = (
    "{n}{m}",
    "{r}",
    "{A}-{r}",
    "v{n}.{n}.{m}",
    "10.0.{n}.{m}",
    "{a}@{b}.org",
    "{A}{p}{m}{p}",
    "{U}_{n}",
    "{r}{p}{s}",
)
LOOSE_QUESTIONS = (
    "what is the {noun} for {name}",
    "whats the {noun} for {name}?",
    "What's the {noun} of {name}?",
    "{noun} for {name}",
    "{name} {noun}?",
    "Tell me the {noun} for {name}.",
    "hey what is {name}'s {noun}",
    "what  is the {noun} for {name} ??",
    "Can you give me the {noun} for {name}, please?",
    "waht is teh {noun} for {name}",
    "I'm looking for the {noun} for {name}",
    "Which {noun} does {name} use?",
)


def plain(rng: random.Random) -> Quiz:
    """Names of lower-case letters, and values of those and digits."""
    return _ask_all([Fact.invent(rng) for _ in range(FACTS)])


def mixed(rng: random.Random) -> Quiz:
    """Names and values in any case, with hyphens, digits and punctuation."""
    return _ask_all(_mixed_facts(rng, FACTS))


def loose(rng: random.Random) -> Quiz:
    """Mixed facts, asked for in other words, and half of the time with the name in lower case."""
    facts = _mixed_facts(rng, FACTS)
    typed = [replace(fact, name=rng.choice([fact.name, fact.name.lower()])) for fact in facts]
    return facts, {_loosely(fact, rng): fact.sentence for fact in typed}


def absent(rng: random.Random) -> Quiz:
    """Questions, half of them loose, about mixed facts that were left out."""
    facts = _mixed_facts(rng, 2 * FACTS)
    return facts[:FACTS], {rng.choice([fact.question, _loosely(fact, rng)]): ABSENT for fact in facts[FACTS:]}


def similar(rng: random.Random) -> Quiz:
    """Four nouns of four names that differ in one digit. Half of these facts are there, and any is asked for."""
    stem = _fill(rng.choice(("{a}-", "{A}", "{a}-{b}-", "{U}_")), rng)
    names = [f"{stem}{number}" for number in rng.sample(range(10), 4)]
    facts = [Fact(noun, name, _fill(rng.choice(VALUES), rng)) for noun in rng.sample(NOUNS, 4) for name in names]
    there = rng.sample(facts, FACTS)
    return there, {fact.question: fact.sentence if fact in there else ABSENT for fact in rng.sample(facts, FACTS)}


KINDS: dict[str, Callable[[random.Random], Quiz]] = {
    kind.__name__: kind for kind in (plain, mixed, loose, absent, similar)
}


def _ask_all(facts: list[Fact]) -> Quiz:
    return facts, {fact.question: fact.sentence for fact in facts}


def _loosely(fact: Fact, rng: random.Random) -> str:
    return rng.choice(LOOSE_QUESTIONS).format(noun=fact.noun, name=fact.name)


def _mixed_facts(rng: random.Random, count: int) -> list[Fact]:
    facts: dict[tuple[str, str], Fact] = {}
    while len(facts) < count:
        fact = Fact(rng.choice(NOUNS), _fill(rng.choice(NAMES), rng), _fill(rng.choice(VALUES), rng))
        facts[fact.noun, fact.name.lower()] = fact
    return list(facts.values())


def _fill(pattern: str, rng: random.Random) -> str:
    first, second = rng.sample(WORDS, 2)
    words = {"a": first, "A": first.title(), "U": first.upper(), "b": second, "B": second.title()}
    words |= {key: "".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(4, 8))) for key in "rs"}
    return pattern.format(**words, n=rng.randrange(100), m=rng.randrange(256), p=rng.choice("!#$%&*+/=@_"))
