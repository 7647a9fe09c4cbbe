"""Masks that are worked out ahead, along guesses, are those that the tokens would have met one at a time."""

import json
import random

import pytest

from hysparse import Sampling
from hysparse.server.conversation import Settings
from hysparse.server.grammar import Constraint
from hysparse.server.masks import Masks
from hysparse.server.vocabulary import Vocabulary

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
GRAMMAR = f'start: opening %json {json.dumps(SCHEMA)}\nopening[lazy]: /(.|\\n)*/ "<call>"'


@pytest.mark.parametrize("seed", range(8))
def test_guesses_change_no_mask(needle, seed):
    rng, guidance = random.Random(seed), Vocabulary(needle).guidance
    reply = list(needle.tokenizer.encode('Hm <ca <call>{"a": "x y", "b": 12}', bos=False))

    def fresh():
        settings = Settings(Sampling(), min_tokens=seed * 5)
        return Masks(Constraint(guidance, GRAMMAR), settings, needle.eos_tokens, needle.info.vocab_size)

    plain, expected = fresh(), []
    for token in reply:
        expected += plain.next()
        plain.advance([token])
    assert len(expected) == len(reply)

    ahead, done = fresh(), 0
    while done < len(reply):
        right = reply[done : done + rng.randrange(8)]
        wrong = [rng.choice([*reply, *needle.eos_tokens]) for _ in range(rng.randrange(4))]
        wanted = expected[done : done + len(right) + 1]
        assert ahead.next(right + wrong)[: len(wanted)] == wanted
        ahead.advance(reply[done : done + len(wanted)])
        done += len(wanted)
    assert ahead.next([reply[0]]) == plain.next()
