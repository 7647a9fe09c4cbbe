"""Tasks of the kinds in NVIDIA's RULER, with its counts and scores, and this project's words."""

import functools
import math
import random
import uuid
from collections.abc import Callable
from typing import Literal

from hysparse.evals.filler import Draft, distinct, scatter, word
from hysparse.evals.questions import Question, asked, share_found

_NOISE = "The wind blows. The tide turns. The day goes by."
Spelling = Callable[[random.Random], str]


def _number(rng: random.Random) -> str:
    return str(rng.randrange(10**6, 10**7))


def _uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def needles(
    draft: Draft,
    *,
    filler: Literal["noise", "prose", "needles"] = "prose",
    key: Spelling = word,
    value: Spelling = _number,
    keys: int = 1,
    values: int = 1,
    queries: int = 1,
) -> Question:
    rng = draft.rng
    new_key = distinct(lambda: key(rng))
    fact = "The code for {} is {}.".format
    names = [new_key() for _ in range(keys)]
    facts = [(name, value(rng)) for name in names for _ in range(values)]
    depths = [draft.depth] + [rng.random() for _ in facts[1:]]
    if filler == "prose":
        lines = draft.prose()
    else:
        lines = draft.lines(lambda: _NOISE if filler == "noise" else fact(new_key(), value(rng)))
    text = scatter(lines, zip(depths, (fact(*each) for each in facts), strict=True))
    answers = [code for _, code in facts[: queries * values]]
    single = len(answers) == 1
    question = f"What {'is the code' if single else 'are all the codes'} for {', '.join(names[:queries])}?"
    return Question(asked(f"{text}\n{question}"), answers, share_found, 128, draft.depth if single else None)


def variable_tracking(draft: Draft, hops: int = 4) -> Question:
    new_name = distinct(lambda: word(draft.rng).upper())
    names, value = [new_name() for _ in range(hops + 1)], _number(draft.rng)
    chain = [f"{name} = {source}" for name, source in zip(names, [value, *names], strict=False)]
    depths = sorted(draft.rng.random() for _ in chain)
    text = scatter(draft.lines(lambda: _NOISE), zip(depths, chain, strict=True))
    question = f"Some lines above assign variables. List every variable that ends up holding {value}."
    return Question(asked(f"{text}\n{question}"), names, share_found, 96)


def common_words(draft: Draft, count: int = 10) -> Question:
    entry = len("1000. abcdefgh ")
    common_repeats, other_repeats = (30, 3) if draft.size > 2 * 30 * count * entry else (6, 1)
    new_word = distinct(lambda: word(draft.rng))
    common = [new_word() for _ in range(count)]
    others = [new_word() for _ in range(count + draft.size // (entry * other_repeats))]
    words = common * common_repeats + others * other_repeats
    draft.rng.shuffle(words)
    text = " ".join(f"{number}. {each}" for number, each in enumerate(words, 1))
    question = f"Which {count} words occur most often in this list?"
    return Question(asked(f"{text}\n{question}"), common, share_found, 128)


def frequent_words(draft: Draft) -> Question:
    """The word of rank k has a share of 1/(k² ζ(2)), and the first rank is noise."""
    new_word = distinct(lambda: word(draft.rng))
    total = max(64, draft.size // 6) / (math.pi**2 / 6)
    ranked = ["...", *(new_word() for _ in range(math.isqrt(int(total))))]
    words = [each for rank, each in enumerate(ranked, 1) for _ in range(int(total / rank**2))]
    draft.rng.shuffle(words)
    question = "Leaving the dots aside, which three words occur most often above?"
    return Question(asked(f"{' '.join(words)}\n{question}"), ranked[1:4], share_found, 64)


GENERATORS: dict[str, Callable[[Draft], Question]] = {
    "single-1": functools.partial(needles, filler="noise"),
    "single-2": needles,
    "single-3": functools.partial(needles, value=_uuid),
    "multikey-1": functools.partial(needles, keys=4),
    "multikey-2": functools.partial(needles, filler="needles"),
    "multikey-3": functools.partial(needles, filler="needles", key=_uuid, value=_uuid),
    "multivalue": functools.partial(needles, values=4),
    "multiquery": functools.partial(needles, keys=4, queries=4),
    "variables": variable_tracking,
    "common-words": common_words,
    "frequent-words": frequent_words,
}
