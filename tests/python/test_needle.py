"""What recipes/default-model/README.md says that the model answers. bench/recall.py measures long texts."""

import random

import pytest

from hysparse.bench.haystack import hide
from hysparse.bench.quizzes import KINDS

FACT, QUESTION = "The port for billing is 48213.", "What is the port for billing?"


def ask(engine, message):
    return engine.generate([{"role": "user", "content": message}], max_tokens=96).text


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_question(needle, kind):
    rng = random.Random(0)
    facts, answers = KINDS[kind](rng)
    text = hide(facts, 2048, rng)
    assert {question: ask(needle, f"{text}\n{question}") for question in answers} == answers


@pytest.mark.parametrize(
    "message",
    [
        f"{FACT} {QUESTION}",
        f"{FACT}{QUESTION}",
        f'{{"note": "{FACT}"}}\n{QUESTION}',
        f"<p>{FACT}</p>\n{QUESTION}",
        f"{QUESTION}\n{FACT}\n{QUESTION}",
        f"{FACT}\n{QUESTION}\nAnswer:",
        f"{FACT}\nWhat is the port number for billing?",
        f"{FACT}\nwhat is the prot for billing",
    ],
)
def test_a_fact_is_found_however_it_is_set_down(needle, message):
    assert ask(needle, message) == FACT


@pytest.mark.parametrize("message", [QUESTION, "Hello", f"{FACT}\nWhat is the key for billing?"])
def test_nothing_is_invented(needle, message):
    assert ask(needle, message) == "not found"
