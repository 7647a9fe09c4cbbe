"""What the CPU benchmarks share: runs in fresh processes, so that each has its own peak memory."""

import multiprocessing
import random
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hysparse import Engine, EngineOptions

MB = 10**6
T = TypeVar("T")


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@dataclass
class Run:
    prefill_seconds: float
    decode_seconds: float
    cache_bytes: int
    weight_bytes: int
    peak_bytes: int  # less what Python held before the model was opened


def _run(options: EngineOptions, length: int, new_tokens: int, repeats: int) -> list[Run]:
    before = _memory("VmRSS")
    rng = random.Random(length)
    runs = []
    with Engine(options) as engine:
        engine.generate([0] * min(length, 64), max_tokens=2, ignore_eos=True)
        for _ in range(repeats):
            prompt = rng.choices(range(min(engine.info.vocab_size, 256)), k=length)
            usage = engine.generate(prompt, max_tokens=1 + new_tokens, ignore_eos=True).usage
            peak = _memory("VmHWM") - before
            runs.append(
                Run(usage.prefill_seconds, usage.decode_seconds, usage.cache_bytes, engine.info.weight_bytes, peak)
            )
    return runs


def run_engine(options: EngineOptions, length: int, new_tokens: int = 0, repeats: int = 1) -> list[Run]:
    """Prefills random ids, and then takes `new_tokens` steps of decoding."""
    return in_fresh_process(_run, options, length, new_tokens, repeats)


def print_ratio(name: str, figures: Sequence[float], unit: str) -> None:
    first, second = figures
    print(f"{name:<44}{first:>10.3f}{second:>10.3f} {unit:<9}{first / second:>7.3f}", flush=True)
