"""Rows to learn from or be judged on: text, the teacher's conversations, and questions about planted facts."""

import random
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hysparse.conversion.facts import NOT_GIVEN, Fact, make_facts
from hysparse.error import Error
from hysparse.text.documents import Document
from hysparse.text.tokenizer import Tokenizer

TEXT, REPLY, ANSWER, CALL = range(4)  # what a token is: prompts count as text, and the last two are known to be right
_TOKENS_PER_FACT = 128
_MOST_FACTS = 48
_UNPLANTED = 0.06  # of questions, so that a student does not learn to make answers up


class Frame(NamedTuple):
    """The tokens that a chat template puts around turns."""

    opening: list[int]  # before the user's first
    inviting: list[int]  # after the user's
    resuming: list[int]  # after the assistant's


class Rows(NamedTuple):
    ids: Tensor
    kinds: Tensor


@dataclass
class Row:
    ids: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)

    def add(self, ids: Sequence[int], kind: int = TEXT) -> None:
        self.ids += ids
        self.kinds += [kind] * len(ids)

    def replies(self) -> list[int]:
        return [token for token, kind in zip(self.ids, self.kinds, strict=True) if kind != TEXT]


class Material:
    def __init__(
        self,
        tokenizer: Tokenizer,
        documents: Iterable[Document],
        conversations: Sequence[Row],
        frame: Frame,
        device: torch.device,
    ) -> None:
        self._tokenizer, self._conversations, self._frame = tokenizer, conversations, frame
        self._device, self._start = device, list(tokenizer.encode(""))
        end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        self._text = np.concatenate([np.array(each.encode(tokenizer) + end, np.int32) for each in documents])
        self.checksum = zlib.crc32(self._text.tobytes())
        self._plain = self._text[~np.isin(self._text, list(tokenizer.special_ids))]
        if not len(self._plain):
            raise Error("the data has no text")
        replies = [token for each in conversations for token in each.replies() if token not in tokenizer.special_ids]
        self._fillers = [self._plain, *([np.array(replies)] if replies else [])]
        sample = tokenizer.decode(self._plain[:100_000].tolist())
        self._words = sorted({*re.findall(r"\b[a-z]{4,9}\b", sample), *("north", "south", "east", "west")})

    def rows(self, rng: random.Random, first: int, count: int, length: int) -> Rows:
        """The kinds of row take turns, from the `first`."""
        chats = [self._chat] if self._conversations else []
        makers = [self._questions, *chats, self._document, *chats]
        rows = [makers[index % len(makers)](rng, length) for index in range(first, first + count)]
        return Rows(
            *(torch.tensor([getattr(row, name)[:length] for row in rows], device=self._device) for name in Rows._fields)
        )

    def haystacks(self, rng: random.Random, count: int, length: int) -> Tensor:
        """[count, length]: text with facts that nothing asks about."""
        rows = []
        for _ in range(count):
            facts = make_facts(rng, rng.randrange(_facts_in(length)), self._words)
            rows.append((self._start + self._planted(rng, self._statements(facts), length))[:length])
        return torch.from_numpy(np.array(rows, np.int64).reshape(count, length)).to(self._device)

    def first_tokens(self, rng: random.Random, count: int) -> Tensor:
        """[count, 1]: what a context may begin with."""
        chat = self._frame.opening[:1] * (count // 4)
        others = self._start[:1] * count or rng.choices(self._plain, k=count)
        return torch.tensor([*chat, *map(int, others)][:count], device=self._device)[:, None]

    def _document(self, rng: random.Random, length: int) -> Row:
        row = Row()
        row.add(self._start + _excerpt(rng, self._text, length))
        return row

    def _chat(self, rng: random.Random, _: int) -> Row:
        """One fills a row. Amid others, a student could not tell its tools from theirs, and might ignore all."""
        return rng.choice(self._conversations)

    def _questions(self, rng: random.Random, length: int) -> Row:
        """A text with facts in it, and then a turn for each. The facts that would leave too little text are dropped."""
        room, planted, turns = length - len(self._frame.opening), list[list[int]](), Row()
        for fact in make_facts(rng, _facts_in(length), self._words):
            absent = bool(planted) and rng.random() < _UNPLANTED
            statements = [] if absent else self._statements([fact])
            turn = self._turn(fact._replace(value=NOT_GIVEN) if absent else fact, first=not planted)
            needed = sum(map(len, statements)) + len(turn.ids)
            if planted and room - needed < length // 2:
                break
            room -= needed
            planted += statements
            turns = Row(turns.ids + turn.ids, turns.kinds + turn.kinds)
        row = Row()
        row.add(self._frame.opening + self._planted(rng, planted, max(room, 0)))
        return Row(row.ids + turns.ids, row.kinds + turns.kinds)

    def _planted(self, rng: random.Random, statements: list[list[int]], room: int) -> list[int]:
        """The statements amid so many tokens of text."""
        filler, ids = _excerpt(rng, rng.choice(self._fillers), room), list[int]()
        rng.shuffle(statements)
        places = sorted(rng.randint(0, room) for _ in statements)
        for start, end, statement in zip([0, *places], [*places, None], [*statements, []], strict=True):
            ids += filler[start:end] + statement
        return ids

    def _statements(self, facts: Iterable[Fact]) -> list[list[int]]:
        return [self._encode(f"\n{each}\n") for fact in facts for each in fact.statements]

    def _turn(self, fact: Fact, *, first: bool) -> Row:
        turn, lead, whole = Row(), self._encode(fact.lead), self._encode(f"{fact.lead} {fact.value}")
        turn.add(self._encode("\n\n") if first else self._frame.resuming)
        turn.add(self._encode(fact.question) + self._frame.inviting)
        turn.add(whole[: len(lead)], REPLY)
        turn.add(whole[len(lead) :], ANSWER)
        turn.add(self._encode("."))
        return turn

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, bos=False))


def _facts_in(length: int) -> int:
    return min(1 + length // _TOKENS_PER_FACT, _MOST_FACTS)


def _excerpt(rng: random.Random, tokens: NDArray[np.integer], length: int) -> list[int]:
    return tokens.take(rng.randrange(len(tokens)) + np.arange(length), mode="wrap").tolist()
