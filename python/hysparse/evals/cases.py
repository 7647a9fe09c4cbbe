"""The unit of an evaluation: one sample, which can be run, recorded and resumed on its own."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from hysparse.error import Error
from hysparse.evals.models import Model
from hysparse.evals.questions import Question

DEPTH_BANDS = 5


@dataclass(frozen=True, kw_only=True)
class Settings:
    lengths: list[int] = field(default_factory=list)  # ascending; empty for each task's own
    data: list[Path] = field(default_factory=list)
    encoding: str | None = None  # of the data
    samples: int | None = None  # the most for each task and length
    seed: int = 0
    max_tokens: int | None = None
    score_last: int | None = None
    evaluator: Model | None = None
    short_context: int = 4096
    note: Callable[[str], None] = print

    def lengths_for(self, model: Model, *defaults: int) -> list[int]:
        if not self.lengths:
            return sorted({min(length, model.max_context or length) for length in defaults})
        if model.max_context and self.lengths[-1] > model.max_context:
            limit = model.max_context
            raise Error(f"a length of {self.lengths[-1]} exceeds {model.name}'s context of {limit}", "context_length")
        return self.lengths


@dataclass(frozen=True)
class Outcome:
    total: float  # a score, or the sum of the scored tokens' negative log-probabilities
    count: int  # 1, or those tokens
    prompt_tokens: int
    reply: str | None = None
    computed_tokens: int | None = None  # of an edited history, when it was first sent


@dataclass(frozen=True)
class Case:
    task: str
    length: int
    key: str  # a digest of all that the outcome depends on
    run: Callable[[], Outcome]
    depth: float | None = None
    control: "Case | None" = None  # the same sample, read cold


def digest(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:32]


def question_case(task: str, length: int, question: Question, model: Model, settings: Settings) -> Case:
    max_tokens = settings.max_tokens or question.max_tokens

    def run() -> Outcome:
        reply, prompt_tokens = model.reply(question, max_tokens)
        return Outcome(question.grade(reply, question.answers), 1, prompt_tokens, reply)

    key = digest(model.identity, task, question.messages, question.answers, max_tokens)
    return Case(task, length, key, run, question.depth)
