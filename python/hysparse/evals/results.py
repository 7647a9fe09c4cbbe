"""From samples' outcomes to a row for each task and length."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hysparse.evals.cases import DEPTH_BANDS, Outcome

_Z = 1.959964  # all intervals are of 95%
_STUDENT_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}


class Sample(NamedTuple):
    depth: float | None
    outcome: Outcome
    control: Outcome | None = None


@dataclass(frozen=True)
class Cold:
    """The same samples with nothing reused."""

    value: float | None
    interval: tuple[float, float] | None
    difference: float  # warm less cold: in points, or for a perplexity in percent
    difference_interval: tuple[float, float] | None
    computed_share: float  # of an edited history, what the warm engine computed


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
    cold: Cold | None = None


def summarize(task: str, length: int, samples: Sequence[Sample]) -> Row:
    outcomes = [sample.outcome for sample in samples]
    size = len(outcomes), round(statistics.fmean(outcome.prompt_tokens for outcome in outcomes))
    if outcomes[0].reply is None:
        scored = [outcome for outcome in outcomes if outcome.count]
        return Row(task, length, "perplexity", *_perplexity(scored), *size, sum(each.count for each in scored))
    mean = statistics.fmean(outcome.total for outcome in outcomes)
    return Row(task, length, "score", 100 * mean, _wilson(mean, len(outcomes)), *size, by_depth=_by_depth(samples))


def compare(task: str, length: int, samples: Sequence[Sample]) -> Row:
    """Of samples with controls. The pairs give the difference a narrower interval than either side has."""
    pairs = [(sample.outcome, sample.control) for sample in samples if sample.control]
    row, cold = summarize(task, length, samples), summarize(task, length, [Sample(None, each) for _, each in pairs])
    mean, reach = _mean([replace(ours, total=ours.total - theirs.total) for ours, theirs in pairs])
    if row.metric == "score":
        # Agresti and Min's, which is not empty where no pair differs.
        count = len(pairs) + 2
        differing, centre = sum(ours.total != theirs.total for ours, theirs in pairs) + 1, mean * len(pairs) / count
        reach = _Z * math.sqrt((differing / count - centre**2) / count)
        difference, ends = 100 * mean, [100 * (centre - reach), 100 * (centre + reach)]
    else:
        difference = 100 * math.expm1(mean)
        ends = [] if reach is None else [100 * math.expm1(mean - reach), 100 * math.expm1(mean + reach)]
    share = statistics.fmean((ours.computed_tokens or 0) / ours.prompt_tokens for ours, _ in pairs)
    return replace(row, cold=Cold(cold.value, cold.interval, difference, (ends[0], ends[1]) if ends else None, share))


def _wilson(mean: float, count: int) -> tuple[float, float]:
    """Errs on the wide side for partial scores, which vary less than ones and zeros do."""
    prior = _Z**2 / count
    centre, reach = mean + prior / 2, math.sqrt(prior * (mean * (1 - mean) + prior / 4))
    return max(0, 100 * (centre - reach) / (1 + prior)), min(100, 100 * (centre + reach) / (1 + prior))


def _mean(outcomes: Sequence[Outcome]) -> tuple[float, float | None]:
    """With half its interval. A sample's tokens are not independent, so the error is that of a ratio of sums."""
    tokens, freedom = sum(each.count for each in outcomes), len(outcomes) - 1
    mean = math.fsum(each.total for each in outcomes) / tokens
    if not freedom:
        return mean, None
    squares = math.fsum((each.total - mean * each.count) ** 2 for each in outcomes)
    quantile = _STUDENT_T.get(freedom, _Z + 2.37 / freedom + 3.4 / freedom**2)  # within 0.002 of Student's
    return mean, quantile * math.sqrt(squares * len(outcomes) / freedom) / tokens


def _perplexity(outcomes: Sequence[Outcome]) -> tuple[float | None, tuple[float, float] | None]:
    if not outcomes:
        return None, None
    loss, reach = _mean(outcomes)
    return _exp(loss), None if reach is None else (_exp(max(0, loss - reach)), _exp(loss + reach))


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # past that, a float overflows


def _by_depth(samples: Sequence[Sample]) -> list[float | None] | None:
    bands: list[list[float]] = [[] for _ in range(DEPTH_BANDS)]
    for depth, outcome, _ in samples:
        if depth is not None:
            bands[int(depth * DEPTH_BANDS)].append(100 * outcome.total)
    return [statistics.fmean(band) if band else None for band in bands] if any(bands) else None


def band_names() -> list[str]:
    return [f"{100 * band // DEPTH_BANDS}-{100 * (band + 1) // DEPTH_BANDS}%" for band in range(DEPTH_BANDS)]


def length_name(tokens: int) -> str:
    return next(f"{tokens >> shift}{unit}" for shift, unit in ((20, "M"), (10, "k"), (0, "")) if tokens % 2**shift == 0)
