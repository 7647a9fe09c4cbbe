"""Passages of mixed lengths, from all over the user's documents."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from hysparse import _native
from hysparse.error import Error
from hysparse.text.documents import Document
from hysparse.text.tokenizer import Tokenizer

SETS = 3  # to fit on, to try settings on, and to check the result on
_DIVISORS = (1, 4, 1, 2, 8)  # of the longest length, in turn


@dataclass(frozen=True)
class Passage:
    tokens: list[int]
    hard: bool


def choose_passages(
    documents: Sequence[Document], tokenizer: Tokenizer, count: int, longest: int
) -> list[list[Passage]]:
    """Three sets that share no text, nor any document if there are enough. Hard documents are fitted on first."""
    for document in documents:
        if not isinstance(document.fields.get("hard") or False, bool):
            raise document.error('"hard" must be true or false')
    shuffled = random.Random(0).sample(documents, len(documents))
    hard = [each for each in shuffled if each.fields.get("hard")][: max(1, count // SETS // 2)]
    if hard:
        taken = {id(each) for each in hard}
        shuffled = [each for each in shuffled if id(each) not in taken]
    groups = [hard + shuffled[SETS - 1 :: SETS], shuffled[0::SETS], shuffled[1::SETS]]
    sets = [list(islice(_passages(group, tokenizer, longest), count // SETS)) for group in groups]
    if all(len(each) == count // SETS for each in sets):
        return sets
    passages = list(islice(_passages(hard + shuffled, tokenizer, longest, SETS), count))
    if len(passages) < SETS:
        raise Error(
            f"the data gives {len(passages)} passages of {_native.SHORTEST_PASSAGE} to {longest:,} tokens, and "
            f"calibration needs {SETS}: add text, or lower --context"
        )
    return [passages[index::SETS] for index in range(SETS)]


def _passages(documents: Sequence[Document], tokenizer: Tokenizer, longest: int, repeats: int = 1) -> Iterator[Passage]:
    """A passage of each document, then another of each that has text left. Each length comes `repeats` times."""
    made = 0
    waiting: list[tuple[Document, list[int], int]] = [(document, [], 0) for document in documents]
    for document, known, start in waiting:
        tokens = known or document.encode(tokenizer)
        length = max(_native.SHORTEST_PASSAGE, longest // _DIVISORS[made // repeats % len(_DIVISORS)])
        # Models that want a start token need it in every passage.
        opening = [token for token in tokens[:1] if start and token in tokenizer.special_ids]
        end = start + length - len(opening)
        if len(tokens) - start >= _native.SHORTEST_PASSAGE:
            yield Passage(opening + tokens[start:end], bool(document.fields.get("hard")))
            made += 1
            waiting.append((document, tokens, end))
