"""What reuse saves when a context grows or is edited."""

from array import array
from collections.abc import Iterator

from hysparse._native import Reuse
from hysparse.bench.report import Prompts, Report, time_first_token, warm_up
from hysparse.engine import Engine
from hysparse.error import Error
from hysparse.options import EngineOptions

_APPENDED = 8192
_EDITED = 16
_ACTION = 48  # tokens of an agent's tool call, and of the note that replaces a dropped result


def time_edits(options: EngineOptions, contexts: list[int]) -> Report:
    """Read a context, then change it in one way after another."""
    with Engine(options) as engine:
        warm_up(engine, contexts[-1])
        report, prompts = Report.of(engine), Prompts(engine)
        for context in contexts:
            cold = 0.0
            for change, prompt in _edits(prompts, context, engine.info.max_context):
                seconds, usage = time_first_token(engine, prompt)
                cold = cold or seconds
                computed = usage.prompt_tokens - usage.cached_tokens
                report.rows.append(
                    {
                        "change": change,
                        "context": len(prompt),
                        "computed_tokens": computed,
                        "computed_share": computed / len(prompt),
                        "first_token_s": seconds,
                        "times_sooner": cold / seconds,
                    }
                )
    return report


def _edits(prompts: Prompts, context: int, limit: int) -> Iterator[tuple[str, "array[int]"]]:
    appended = min(_APPENDED, context // 8)
    prompt = prompts.make(min(context, limit - appended - _EDITED - 1))
    yield "cold", prompt
    for change, place, removed, added in (
        ("insert near the start", min(100, len(prompt) // 8), 0, _EDITED),
        ("delete in the middle", len(prompt) // 2, _EDITED, 0),
        ("replace near the end", len(prompt) * 9 // 10, _EDITED, _EDITED),
    ):
        prompt = prompt[:place] + prompts.make(added) + prompt[place + removed :]
        yield change, prompt
    yield f"append {appended}", prompt + prompts.make(appended)


def replay_trace(options: EngineOptions, contexts: list[int], turns: int, modes: list[str]) -> Report:
    """Send the same session to a fresh engine for each kind of reuse."""
    if unknown := set(modes) - set(Reuse.__members__):
        raise Error(f"reuse is off, prefix, full or splice, not {unknown.pop()!r}")
    rows = []
    for mode in modes:
        with Engine(options, reuse=mode) as engine:
            warm_up(engine, contexts[-1])
            report, prompts = Report.of(engine), Prompts(engine)
            for context in contexts:
                timings = [time_first_token(engine, prompt) for prompt in agent_trace(prompts, context, turns)]
                sent = sum(usage.prompt_tokens for _, usage in timings)
                rows.append(
                    {
                        "reuse": mode if mode == engine.info.reuse.name else f"{mode} (gets {engine.info.reuse.name})",
                        "context": context,
                        "turns": turns,
                        "prompt_tokens": sent,
                        "computed_tokens": sent - sum(usage.cached_tokens for _, usage in timings),
                        "total_s": sum(seconds for seconds, _ in timings),
                        "slowest_turn_s": max(seconds for seconds, _ in timings),
                    }
                )
    report.rows = rows
    return report


def agent_trace(prompts: Prompts, context: int, turns: int) -> Iterator["array[int]"]:
    """Each turn adds a short action and a long observation. A history that outgrows `context` is compacted: its
    oldest observations give way to short notes until a quarter of the context is free."""
    action = min(_ACTION, context // (8 * turns) + 1)
    history = [prompts.make(context // 32)]
    whole: list[int] = []  # where the observations that remain are
    for _ in range(turns):
        history += [prompts.make(action), prompts.make(prompts.random.randint(context // 16, context * 3 // 16))]
        whole.append(len(history) - 1)
        if sum(map(len, history)) >= context:
            while whole and sum(map(len, history)) > context * 3 // 4:
                history[whole.pop(0)] = prompts.make(action)
        yield sum(history, array("i"))
