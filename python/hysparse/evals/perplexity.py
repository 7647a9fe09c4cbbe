"""Perplexity of all tokens, of those that need a long context (LongPPL), and of an assistant's turns (AgentPPL)."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import tokenizers

from hysparse.error import Error
from hysparse.evals.cases import Case, Outcome, Settings, digest
from hysparse.evals.models import Model
from hysparse.text.documents import Document, read_documents
from hysparse.text.special import well_formed
from hysparse.text.tokenizer import Tokenizer

# LongPPL's key tokens gain more than this many nats from the long context, and then cost less than that many.
KEY_GAIN = 2
KEY_LOSS = 2

Span = tuple[int, int]
Passage = tuple[Sequence[int], Sequence[range]]  # token ids, and the positions to score


def check(task: str, document: Document) -> None:
    if task == "agentppl" and not any(message["role"] == "assistant" for message in document.messages[1:]):
        raise document.error('agentppl needs "messages" with a reply by the assistant')
    if task == "longppl" and document.messages:
        raise document.error('longppl needs "text"')


def cases(task: str, model: Model, settings: Settings) -> Iterator[Case]:
    cases_of, default_length = TASKS[task]
    for length in settings.lengths_for(model, default_length):
        every = (
            case
            for document in read_documents(settings.data, settings.encoding)
            for case in cases_of(document, length, model, settings)
        )
        yield from itertools.islice(every, settings.samples)


def _score(model: Model, passages: Sequence[Passage]) -> Outcome:
    total = sum(model.loss(ids, ranges) for ids, ranges in passages)
    count = sum(len(scored) for _, ranges in passages for scored in ranges)
    return Outcome(total, count, max(len(ids) for ids, _ in passages))


def _case(task: str, length: int, model: Model, passages: Sequence[Passage]) -> Case:
    return Case(task, length, digest(model.identity, passages), functools.partial(_score, model, passages))


def _pieces(document: Document, length: int, model: Model, settings: Settings) -> Iterator[Case]:
    ids = document.encode(model.tokenizer)
    opening = [*model.tokenizer.encode("")]
    if ids[: len(opening)] != opening:
        opening = []
    step = max(1, length - len(opening))
    for start in range(len(opening), len(ids), step):
        piece = opening + ids[start : start + step]
        first = max(1, len(piece) - (settings.score_last or length))
        if len(piece) > 1:
            yield _case("perplexity", length, model, [(piece, [range(first, len(piece))])])


def _agent_turns(document: Document, length: int, model: Model, _: Settings) -> Iterator[Case]:
    passages = []
    for ids, turns in document.replies(model.tokenizer):
        within = (range(max(1, turn.start), min(turn.stop, length)) for turn in turns)
        if ranges := [scored for scored in within if scored]:
            passages.append((ids[: ranges[-1].stop], ranges))
    if passages:
        yield _case("agentppl", length, model, passages)


def _key_tokens(document: Document, length: int, model: Model, settings: Settings) -> Iterator[Case]:
    evaluator, short = settings.evaluator, settings.short_context
    assert evaluator is not None
    if length <= short:
        raise Error(f"longppl needs lengths above --short-context, which is {short}")
    text = well_formed(model.tokenizer.decode(document.encode(model.tokenizer)[:length]))

    def run() -> Outcome:
        ids, spans = _tokenize(model, text, length)
        with document.blamed():
            keys = _key_spans(evaluator, text, short)
        positions = _positions_within(spans, keys)
        logprobs = model.logprobs(ids) if positions else []
        return Outcome(-sum(logprobs[position - 1] for position in positions), len(positions), len(ids))

    yield Case("longppl", length, digest(model.identity, evaluator.identity, short, length, text), run)


def _key_spans(evaluator: Model, text: str, short: int) -> list[Span]:
    """The characters of the key tokens, so that the model may have another tokenizer. Neighbours are merged."""
    ids, spans = _tokenize(evaluator, text, evaluator.max_context)
    if len(ids) <= short:
        return []
    with_long = evaluator.logprobs(ids)
    stride = max(1, short // 4)  # tokens that share a short context
    keys: list[Span] = []
    for start in range(0, len(ids) - short, stride):
        with_short = evaluator.logprobs(ids[start : start + short + stride])
        for position, logprob in enumerate(with_short[short - 1 :], start + short):
            if with_long[position - 1] > max(logprob + KEY_GAIN, -KEY_LOSS):
                begin, end = spans[position]
                keys.append((keys.pop()[0] if keys and keys[-1][1] >= begin else begin, end))
    return keys


def _positions_within(spans: list[Span], keys: list[Span]) -> list[int]:
    def within(begin: int, end: int) -> bool:
        index = bisect.bisect_right(keys, begin, key=lambda key: key[0])
        return index > 0 and end <= keys[index - 1][1]

    return [position for position, span in enumerate(spans) if position and within(*span)]


def _tokenize(model: Model, text: str, limit: int | None) -> tuple[list[int], list[Span]]:
    encoding = _with_offsets(model.tokenizer).encode(text)
    return encoding.ids[:limit], encoding.offsets[:limit]


@functools.lru_cache(maxsize=1)
def _with_offsets(original: Tokenizer) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(original.source())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


TASKS: dict[str, tuple[Callable[[Document, int, Model, Settings], Iterator[Case]], int]] = {
    "perplexity": (_pieces, 4096),
    "longppl": (_key_tokens, 32768),
    "agentppl": (_agent_turns, 32768),
}
