"""The bundled model's training data: conversations that mix filler, facts and many questions about them.

Full attention does not see positions, so a key whose logit is raised by b acts as e^b copies of itself. Raising the
filler's makes a few hundred bytes of it compete with a fact as a million would.
"""

from random import Random

import numpy as np
from facts import Fact, invent_fact, near_miss, word
from wording import filler, question, statement

USER, ASSISTANT, END, NO_VALUE = 256, 257, 258, 259
IGNORED = -100
ABSENT = "not found"


def conversations(
    tokenizer: object,
    rng: np.random.Generator,
    batch: int,
    length: int,
    progress: float,
    *,
    filler_bias: float,
    near_misses: float,
    ramp: float,
    document: int = 0,
) -> dict[str, np.ndarray | int]:
    """Half of the batches open with `document` more tokens, which hold no question and so skip the upper layers.

    The filler's bias grows over the share `ramp` of the run. All at once, it would take the whole attention of full
    layers that cannot look up yet, and leave them no gradient to learn from.
    """
    filler_bias *= min(1, progress / ramp) ** 2
    source = Random(int(rng.integers(1 << 62)))
    document = source.choice([0, document])
    end = document + length
    talks = [
        Conversation(source, filler_bias * min(1, 1.3 * source.random() ** 0.5), near_misses) for _ in range(batch)
    ]
    for talk in talks:
        talk.write(document, end)
    return {
        "input_ids": np.array([talk.ids[:end] for talk in talks]),
        "labels": np.array([talk.labels[:end] for talk in talks]),
        "key_bias": np.array([talk.key_bias[:end] for talk in talks], np.float32),
        "logits_to_keep": length,
    }


class Conversation:
    def __init__(self, rng: Random, filler_bias: float, near_misses: float) -> None:
        self.ids: list[int] = []
        self.labels: list[int] = []
        self.key_bias: list[float] = []
        self._rng, self._filler_bias, self._near_misses = rng, filler_bias, near_misses
        self._known: dict[tuple[str, str], Fact] = {}
        self._unasked: list[Fact] = []

    def write(self, document: int, length: int) -> None:
        rng = self._rng
        self._add([USER])
        facts_share = rng.uniform(0.4, 0.9)
        while len(self.ids) < document - 40:
            if rng.random() < facts_share:
                self._state(self._new_fact())
            else:
                self._add_filler(self._new_fact())
        self._turn(facts=0 if document else rng.choice([0, 1, 1, 1, 2, 2, 3, 3, 4, 5]))
        while len(self.ids) < length:
            self._add([USER])
            self._turn(facts=(rng.random() < 0.1) if self._unasked else rng.randint(1, 3))

    def _turn(self, facts: int) -> None:
        rng = self._rng
        for _ in range(facts):
            if rng.random() < 0.15:
                self._add_filler(self._new_fact())
            self._state(self._new_fact())
        if self._unasked and rng.random() < 0.68:
            fact = self._unasked.pop(rng.randrange(len(self._unasked)))
        else:
            fact = self._new_fact()
        if rng.random() < 0.27:
            self._add_filler(fact)
        if rng.random() < 0.01:
            self._add_filler(fact)
            self._add([END, ASSISTANT])
            self._add([*ABSENT.encode(), END], taught=True)
        else:
            self._ask(fact)

    def _ask(self, fact: Fact) -> None:
        rng = self._rng
        name = fact.name if rng.random() < 0.75 else rng.choice([str.lower, str.lower, str.upper, str.title])(fact.name)
        self._add([*question(fact.noun, name, rng).encode(), END, ASSISTANT])
        # Whether to answer is one bit, and too little to learn a look-up from. The row before, whose output is never
        # used, is therefore taught the value's first byte.
        self.labels[-1] = self._known[fact.subject].value.encode()[0] if fact.subject in self._known else NO_VALUE
        opening = f"The {fact.noun} for {name} is "
        if fact.subject in self._known:
            answer = f"{opening}{self._known[fact.subject].value}."
        elif rng.random() < 0.2:
            # A second chance: an answer that was wrongly begun should not end with an invented value.
            self._add(list(opening.encode()))
            answer = f"{ABSENT}."
        else:
            answer = ABSENT
        self._add([*answer.encode(), END], taught=True)

    def _new_fact(self) -> Fact:
        if self._known and self._rng.random() < self._near_misses:
            return near_miss(self._rng.choice(list(self._known.values())), self._rng)
        return invent_fact(self._rng)

    def _state(self, fact: Fact) -> None:
        if fact.subject not in self._known:
            self._known[fact.subject] = fact
            self._unasked.append(fact)
            # A fact must also win against many of its kind.
            self._add(list(statement(fact, self._rng).encode()), bias=self._rng.random() * self._filler_bias / 5)

    def _add_filler(self, about: Fact) -> None:
        rng = self._rng
        if rng.random() < 0.1:
            unrelated = invent_fact(rng)._replace(name=f"{word(rng)}{rng.getrandbits(16):x}")
            self._add(list(statement(unrelated, rng).encode()), bias=self._filler_bias / 2)
        else:
            text = filler(about, rng) + rng.choice(["\n", "\n", "\n", "\n\n", " "])
            self._add(list(text.encode()), bias=self._filler_bias)

    def _add(self, ids: list[int], taught: bool = False, bias: float = 0) -> None:
        self.ids += ids
        self.labels += ids if taught else [IGNORED] * len(ids)
        self.key_bias += [bias] * len(ids)
