"""From samples' outcomes to a row for each task and length."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from hysparse.evals.cases import DEPTH_BANDS, Outcome

_Z = 1.959964  # all intervals are of 95%
_STUDENT_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


@dataclass(frozen=True)
class Row:
    task: str
    length: int
    metric: str  # "score", from 0 to 100, or "perplexity"
    value: float | None  # None if no token was scored
    interval: tuple[float, float] | None
    samples: int
    mean_prompt_tokens: int
    scored_tokens: int | None = None
    by_depth: list[float | None] | None = None  # from the prompt's start to its end


def summarize(task: str, length: int, samples: Sequence[tuple[float | None, Outcome]]) -> Row:
    """Takes each sample's depth and outcome."""
    outcomes = [outcome for _, outcome in samples]
    size = len(outcomes), round(statistics.fmean(outcome.prompt_tokens for outcome in outcomes))
    if outcomes[0].reply is None:
        scored = [outcome for outcome in outcomes if outcome.count]
        return Row(task, length, "perplexity", *_perplexity(scored), *size, sum(each.count for each in scored))
    mean = statistics.fmean(outcome.total for outcome in outcomes)
    return Row(task, length, "score", 100 * mean, _wilson(mean, len(outcomes)), *size, by_depth=_by_depth(samples))


def _wilson(mean: float, count: int) -> tuple[float, float]:
    """Errs on the wide side for partial scores, which vary less than ones and zeros do."""
    prior = _Z**2 / count
    centre, reach = mean + prior / 2, math.sqrt(prior * (mean * (1 - mean) + prior / 4))
    return max(0, 100 * (centre - reach) / (1 + prior)), min(100, 100 * (centre + reach) / (1 + prior))


def _perplexity(outcomes: Sequence[Outcome]) -> tuple[float | None, tuple[float, float] | None]:
    """A sample's tokens are not independent, so the error is that of a ratio of sums over samples."""
    if not outcomes:
        return None, None
    tokens, freedom = sum(each.count for each in outcomes), len(outcomes) - 1
    loss = math.fsum(each.total for each in outcomes) / tokens
    if not freedom:
        return _exp(loss), None
    squares = math.fsum((each.total - loss * each.count) ** 2 for each in outcomes)
    quantile = _STUDENT_T.get(freedom, _Z + 2.37 / freedom + 3.4 / freedom**2)  # within 0.002 of Student's
    reach = quantile * math.sqrt(squares * len(outcomes) / freedom) / tokens
    return _exp(loss), (_exp(max(0, loss - reach)), _exp(loss + reach))


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # past that, a float overflows


def _by_depth(samples: Sequence[tuple[float | None, Outcome]]) -> list[float | None] | None:
    bands: list[list[float]] = [[] for _ in range(DEPTH_BANDS)]
    for depth, outcome in samples:
        if depth is not None:
            bands[int(depth * DEPTH_BANDS)].append(100 * outcome.total)
    return [statistics.fmean(band) if band else None for band in bands] if any(bands) else None


def band_names() -> list[str]:
    return [f"{100 * band // DEPTH_BANDS}-{100 * (band + 1) // DEPTH_BANDS}%" for band in range(DEPTH_BANDS)]


def length_name(tokens: int) -> str:
    return next(f"{tokens >> shift}{unit}" for shift, unit in ((20, "M"), (10, "k"), (0, "")) if tokens % 2**shift == 0)
