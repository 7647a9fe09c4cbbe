"""What the workloads share: their prompts, their stopwatch and the form of their results."""

import random
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hysparse._native import Usage
from hysparse.engine import Engine
from hysparse.error import Error


@dataclass
class Report:
    """Names in `rows` end in their unit: `_s`, `_per_s`, `_bytes`, or `_share` for a fraction."""

    model: str
    random_weights: bool
    device: str
    settings: dict[str, Any]
    limits: dict[str, float] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, engine: Engine) -> "Report":
        options = engine.options
        names = ("prefill", "kv_dtype", "quantize", "quantize_experts", "quantize_activations", "threads")
        settings = {"dtype": engine.info.dtype.name} | {name: getattr(options, name) for name in names}
        return cls(options.model_name, options.random_weights, engine.info.device_name, settings)

    def title(self) -> str:
        chosen = [f"{name} {value}" for name, value in self.settings.items() if value and value not in ("auto", "none")]
        return f"{self.model}{', random weights,' if self.random_weights else ''} on {self.device}: {', '.join(chosen)}"


class Prompts:
    """Random ids, the same in every run."""

    def __init__(self, engine: Engine) -> None:
        self.random = random.Random(0)
        self._vocabulary = range(engine.info.vocab_size)

    def make(self, length: int) -> "array[int]":
        return array("i", self.random.choices(self._vocabulary, k=length))


def time_first_token(engine: Engine, prompt: Sequence[int]) -> tuple[float, Usage]:
    start = time.perf_counter()
    usage = engine.generate(prompt, max_tokens=1).usage
    return time.perf_counter() - start, usage


def warm_up(engine: Engine, longest: int) -> None:
    """Check that the longest context fits, and pay for first calls and page faults before timing."""
    if longest > engine.info.max_context:
        limit = engine.info.max_context
        raise Error(f"this needs a context of {longest} tokens, and the limit is {limit}", "context_length")
    engine.generate(Prompts(engine).make(min(longest // 2 + 1, 2048)), max_tokens=4, ignore_eos=True, cache_salt="warm")
