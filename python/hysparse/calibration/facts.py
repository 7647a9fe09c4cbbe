"""Facts to plant in passages. They look alike, so the model must tell them apart by their keys."""

import random
from itertools import product

from hysparse import _native
from hysparse.text.tokenizer import Tokenizer

_COLOURS = ("amber", "black", "blue", "green", "grey", "orange", "purple", "red", "silver", "white", "yellow")
_PLACES = ("barn", "bridge", "cellar", "gate", "harbour", "hut", "mill", "shed", "tower", "vault", "wagon")


def make_facts(tokenizer: Tokenizer) -> list[_native.Fact]:
    rng = random.Random(0)
    keys = [f"{colour} {place}" for colour, place in product(_COLOURS, _PLACES)]
    rng.shuffle(keys)
    facts = []
    for key in keys:
        cue = f".\nThe code of the {key} is"
        whole = list(tokenizer.encode(f"{cue} {rng.randrange(10**6, 10**7)}", bos=False))
        known = len(tokenizer.encode(cue, bos=False))
        # Some tokenizers give the space a token of its own, which says nothing of retrieval.
        known += tokenizer.decode(whole[known : known + 1]).isspace()
        facts.append(_native.Fact(whole[:known], whole[known:]))
    return facts
