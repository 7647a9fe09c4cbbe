"""How much a long prompt and the sequences that are decoding slow each other."""

import contextlib
import time
from collections.abc import Sequence

from hysparse.bench.report import Prompts, Report, time_first_token, warm_up
from hysparse.engine import Engine
from hysparse.error import Error
from hysparse.options import EngineOptions
from hysparse.stream import Stream

_DECODING_CONTEXT = 8192


def time_arrival(options: EngineOptions, contexts: list[int], batches: list[int]) -> Report:
    if batches[-1] >= options.max_batch:
        raise Error(f"a prompt beside a batch of {batches[-1]} needs --max-batch {batches[-1] + 1}")
    with Engine(options, reuse="off") as engine:
        warm_up(engine, contexts[-1])
        report, prompts = Report.of(engine), Prompts(engine)
        for context in contexts:
            prompt = prompts.make(min(context, engine.info.max_context - 1))
            alone, _ = time_first_token(engine, prompt)
            for batch in batches:
                others = [prompts.make(min(_DECODING_CONTEXT, context // 4 + 1)) for _ in range(batch)]
                seconds, gap = _arrive(engine, prompt, others)
                report.rows.append(
                    {
                        "context": len(prompt),
                        "decoding": batch,
                        "first_token_alone_s": alone,
                        "first_token_s": seconds,
                        "times_slower": seconds / alone,
                        "longest_gap_s": gap,
                    }
                )
    return report


def _arrive(engine: Engine, prompt: Sequence[int], others: Sequence[Sequence[int]]) -> tuple[float, float]:
    """The prompt's time to its first token, and the longest wait until all the others had one more."""
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(engine.stream(other, max_tokens=None, ignore_eos=True)) for other in others]
        for _ in range(4):
            _await_tokens(streams)
        start = previous = time.perf_counter()
        arrival = stack.enter_context(engine.stream(prompt, max_tokens=1))
        gap = 0.0
        while not arrival.finished:
            _await_tokens(streams)
            now = time.perf_counter()
            gap, previous = max(gap, now - previous), now
            arrival.poll(0)
        return previous - start, gap


def _await_tokens(streams: list[Stream]) -> None:
    for stream in streams:
        if not any(output.tokens for output in stream):
            raise Error("a decoding sequence reached the end of its context before the prompt was read")
