"""Time to first token, decode rate and memory, over context lengths and batch sizes."""

import contextlib
import resource
import statistics
import time
from collections.abc import Sequence
from typing import Any

from hysparse import _native
from hysparse.bench.report import Prompts, Report, time_first_token, warm_up
from hysparse.checkpoint import locate
from hysparse.engine import Engine
from hysparse.error import Error
from hysparse.options import EngineOptions, Sampling
from hysparse.stream import Stream


def time_lengths(options: EngineOptions, contexts: list[int], batches: list[int], steps: int, longest: int) -> Report:
    """Contexts over `longest` are not run: their first token is extrapolated from the last that was, by FLOPs."""
    if longest < contexts[0]:
        raise Error(f"nothing to extrapolate from: no context is {longest} tokens or shorter")
    if batches[-1] > options.max_batch:
        raise Error(f"a batch of {batches[-1]} needs --max-batch {batches[-1]}")
    native = options.to_native(locate(options, weights=False))
    costs = {context: _native.estimate_cost(native, context).model for context in contexts}
    # Each prompt is timed alone, and its cache then serves the batches.
    with Engine(options, reuse="prefix") as engine:
        warm_up(engine, max(context for context in contexts if context <= longest))
        report = Report.of(engine)
        prompts = Prompts(engine)
        for context, cost in costs.items():
            if context <= longest:
                report.rows += _time_context(engine, prompts, context, batches, steps)
            elif measured := [row for row in report.rows if "prefill_flops_per_s" in row]:
                seconds = _prefill_flops(cost, options) / measured[-1]["prefill_flops_per_s"]
                report.rows.append({"context": context, "batch": 1, "first_token_s": seconds, "note": "extrapolated"})
    _add_shares(report, _native.measure_limits(native))  # last, since its buffers would count as the engine's memory
    return report


def _add_shares(report: Report, limits: _native.DeviceLimits) -> None:
    report.limits = {"flops_per_s": limits.flops_per_second, "bytes_per_s": limits.bytes_per_second}
    for row in report.rows:
        if "note" not in row:
            row["prefill_share"] = row["prefill_flops_per_s"] / limits.flops_per_second
            row["decode_share"] = row.pop("decode_bytes_per_s") / limits.bytes_per_second


def _time_context(
    engine: Engine, prompts: Prompts, context: int, batches: list[int], steps: int
) -> list[dict[str, Any]]:
    headroom = steps + 16 * batches[-1]  # the first sequences decode while the last are starting
    length = min(context, engine.info.max_context - headroom)
    if length < 1:
        raise Error(f"a context of {engine.info.max_context} tokens leaves no room to decode {headroom}")
    fitting = [batch for batch in batches if batch * (length + headroom) <= engine.info.cache_capacity]
    sequences = [prompts.make(length) for _ in range(max(fitting, default=0))]
    timings = [time_first_token(engine, prompt) for prompt in sequences]
    cost = _native.estimate_cost(engine.options.to_native(engine.folder), length).model
    rows = []
    for batch in fitting:
        first_token = statistics.median(seconds for seconds, _ in timings)
        token_rate = _decode_rate(engine, sequences[:batch], steps, headroom)
        rows.append(
            {
                "context": length,
                "batch": batch,
                "first_token_s": first_token,
                "prefill_flops_per_s": _prefill_flops(cost, engine.options) / first_token,
                "decode_tokens_per_s": token_rate,
                "decode_bytes_per_s": _step_bytes(cost, batch) * token_rate / batch,
                "weight_bytes": engine.info.weight_bytes,
                "cache_bytes": batch * timings[0][1].cache_bytes,
                "host_peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            }
        )
    return rows + [{"context": length, "batch": batch, "note": "does not fit"} for batch in batches[len(fitting) :]]


def _prefill_flops(cost: _native.Cost, options: EngineOptions) -> float:
    return {"demand": cost.demand_flops, "exit": cost.exit_flops, "all": cost.all_flops}[options.prefill]


def _step_bytes(cost: _native.Cost, batch: int) -> float:
    """A batch reads shared weights once, and each expert once if any sequence picks it, under even routing."""
    unpicked = (1 - cost.active_expert_bytes / cost.expert_bytes) ** batch if cost.expert_bytes else 1
    shared = cost.decode_weight_bytes - cost.active_expert_bytes
    return shared + cost.expert_bytes * (1 - unpicked) + batch * cost.decode_cache_bytes


def _decode_rate(engine: Engine, prompts: Sequence[Sequence[int]], steps: int, headroom: int) -> float:
    """Tokens a second over all sequences, timed while all of them are decoding."""
    with contextlib.ExitStack() as stack:
        greedy = Sampling(temperature=0, repetition_penalty=1)
        streams = [
            stack.enter_context(engine.stream(prompt, max_tokens=headroom, ignore_eos=True, sampling=greedy))
            for prompt in prompts
        ]
        _advance(streams, 4)
        start = time.perf_counter()
        tokens = _advance(streams, steps)
        return tokens / (time.perf_counter() - start)


def _advance(streams: list[Stream], steps: int) -> int:
    """Wait until the last stream has `steps` more tokens. Returns how many all of them gained."""
    gained = 0
    for output in streams[-1]:
        gained += len(output.tokens)
        if gained >= steps:
            break
    return gained + sum(len(news.tokens) for stream in streams[:-1] if (news := stream.poll(0)))
