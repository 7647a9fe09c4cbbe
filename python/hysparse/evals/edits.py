"""What splicing costs: an edited history, read by an engine that knew its earlier version, and read cold."""

import functools
import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from hysparse.engine import Engine
from hysparse.error import Error
from hysparse.evals.cases import Case, Outcome, Settings, digest
from hysparse.evals.histories import CHANGED, JOINED, KEPT, History, Quiz, make_history, source_files
from hysparse.evals.models import GREEDY, LocalModel, Model
from hysparse.server.conversation import Conversation
from hysparse.server.dialect import Dialect
from hysparse.text.template import thinking_variables

TASK = "edits"
DEFAULT_QUESTIONS = 200
_REPLY_TOKENS = 32
_SCORED_TOKENS = 256

Encode = Callable[[Conversation], Sequence[int]]


def cases(task: str, model: Model, settings: Settings) -> Iterator[Case]:
    assert isinstance(model, LocalModel)
    files, encode = source_files(settings.data, settings.encoding), encoder(model.engine)
    wanted, each = settings.samples or DEFAULT_QUESTIONS, KEPT + CHANGED + JOINED
    for length in settings.lengths_for(model, 4096):
        for index in range(math.ceil(wanted / each)):
            history = fit_history(f"{settings.seed} {length} {index}", files, length, encode)
            history = replace(history, quizzes=history.quizzes[: wanted - index * each])
            warm, cold = (_Reading(model, encode, history, warm) for warm in (True, False))
            for ours, control in zip(warm.cases(length), cold.cases(length), strict=True):
                yield replace(ours, control=control)


def encoder(engine: Engine) -> Encode:
    """As the server would, with no reasoning."""
    dialect = Dialect(engine.tokenizer)
    return lambda conversation: dialect.encode(replace(conversation, template_variables=thinking_variables(False)))


def fit_history(seed: str, files: Sequence[tuple[str, str]], length: int, encode: Encode) -> History:
    """One whose earlier version nearly fills `length`, but for room to score what follows."""
    room, size = length - _SCORED_TOKENS - _REPLY_TOKENS, max(16, length // 8)
    best: tuple[int, History] | None = None
    for _ in range(12):
        history = make_history(random.Random(seed), files, size)
        tokens = max(len(encode(version.conversation())) for version in (history.before, history.after))
        if tokens <= room and (best is None or tokens > best[0]):
            best = tokens, history
        if best and best[0] >= 0.95 * room:
            break
        size = max(16, int(size * 0.99 * room / tokens))
    if best is None:
        raise Error(f"{length} tokens are too few for {TASK}, which needs over {tokens + length - room}")
    return best[1]


def answer(engine: Engine, ids: Sequence[int], quiz: Quiz, **settings: object) -> str:
    return engine.generate(ids, max_tokens=_REPLY_TOKENS, sampling=GREEDY, stop=quiz.stop, **settings).text


class _Reading:
    """One history in the engine, warm or cold. It is read when the first of its cases runs."""

    def __init__(self, model: LocalModel, encode: Encode, history: History, warm: bool) -> None:
        self._engine, self._encode, self._history, self._warm = model.engine, encode, history, warm
        self._identity = model.identity if warm else model.cold_identity
        self._before = encode(history.before.conversation())
        self._settings = {"cache_salt": digest(warm, list(self._before)), "full_compute": not warm}
        self._lock = threading.Lock()
        self._computed: int | None = None

    def cases(self, length: int) -> Iterator[Case]:
        after = self._history.after
        for quiz in self._history.quizzes:
            ids = self._encode(after.asked(quiz))
            yield self._case(quiz.kind, length, ids, functools.partial(self._ask, ids, quiz))
        call, result = self._history.sequel.messages()
        ids = self._encode(after.conversation(call, result))
        empty = self._encode(after.conversation(call, replace(result, content="")))
        start = next(i for i, (a, b) in enumerate(zip(ids, empty, strict=False)) if a != b)
        ids = ids[: min(length, start + min(_SCORED_TOKENS, len(ids) - len(empty)))]
        yield self._case("perplexity", length, ids, functools.partial(self._score, ids, len(ids) - start))

    def _case(self, kind: str, length: int, ids: Sequence[int], run: Callable[[], Outcome]) -> Case:
        return Case(f"{TASK}/{kind}", length, digest(self._identity, self._settings, list(ids)), run)

    def _read(self) -> int:
        """The tokens that the edited history took. Always with the first question, so that results repeat."""
        with self._lock:
            if self._computed is None:
                if self._warm:
                    self._engine.generate(self._before, max_tokens=0, **self._settings)
                first = self._encode(self._history.after.asked(self._history.quizzes[0]))
                usage = self._engine.generate(first, max_tokens=0, **self._settings).usage
                self._computed = usage.prompt_tokens - usage.cached_tokens
            return self._computed

    def _ask(self, ids: Sequence[int], quiz: Quiz) -> Outcome:
        computed, reply = self._read(), answer(self._engine, ids, quiz, **self._settings)
        return Outcome(quiz.score(reply), 1, len(ids), reply, computed)

    def _score(self, ids: Sequence[int], count: int) -> Outcome:
        computed = self._read()
        output = self._engine.generate(ids, max_tokens=0, prompt_logprobs=True, scored_tokens=count, **self._settings)
        return Outcome(-sum(token.logprob for token in output.prompt_logprobs), count, len(ids), None, computed)
