"""Seeded questions that fill a length."""

import random
from collections.abc import Callable, Iterator

from hysparse.error import Error
from hysparse.evals import graphwalks_style, mrcr_style, ruler_style
from hysparse.evals.cases import DEPTH_BANDS, Case, Settings, question_case
from hysparse.evals.filler import Draft
from hysparse.evals.models import Model
from hysparse.evals.questions import Question
from hysparse.text.documents import read_documents

# The suffix keeps these apart from the benchmarks' own data, whose scores they do not predict.
_FAMILIES = {"ruler-style": ruler_style, "mrcr-style": mrcr_style, "graphwalks-style": graphwalks_style}
GENERATORS: dict[str, Callable[[Draft], Question]] = {
    f"{family}/{name}": generator
    for family, module in _FAMILIES.items()
    for name, generator in module.GENERATORS.items()
}
DEFAULT_SAMPLES = 50


def cases(task: str, model: Model, settings: Settings) -> Iterator[Case]:
    text = "\n".join(document.text for document in read_documents(settings.data, settings.encoding))
    for length in settings.lengths_for(model, 4096):
        for index in range(settings.samples or DEFAULT_SAMPLES):
            yield question_case(task, length, _fit(task, length, index, settings.seed, text, model), model, settings)


def _fit(task: str, length: int, index: int, seed: int, text: str, model: Model) -> Question:
    """The longest question found that leaves room for its reply within `length` tokens."""
    best, best_tokens, size = None, 0, length
    for _ in range(12):
        rng = random.Random(f"{seed} {task} {length} {index}")
        question = GENERATORS[task](Draft(rng, size, (index % DEPTH_BANDS + rng.random()) / DEPTH_BANDS, text))
        room, tokens = length - question.max_tokens, model.count(task, question)
        if best_tokens < tokens <= room:
            best, best_tokens = question, tokens
        if best and best_tokens >= 0.98 * room:
            break
        size = max(1, int(size * (0.99 if best or tokens < room else 0.9) * room / tokens))
    if best is None:
        raise Error(f"{length} tokens are too few for {task}, which needs about {tokens + question.max_tokens}")
    return best
