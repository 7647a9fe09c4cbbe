"""Student beside teacher, through the engine, on material that training never saw."""

import dataclasses
import json
import math
import random
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hysparse import _native
from hysparse.checkpoint import locate
from hysparse.conversion.conversations import can_chat, converse
from hysparse.conversion.material import Row
from hysparse.conversion.prompts import Prompt, Prompts
from hysparse.conversion.run import UNDISTILLED, Watcher
from hysparse.conversion.settings import Conversion
from hysparse.conversion.texts import held_out_documents, joined_text
from hysparse.engine import Engine
from hysparse.evals.cases import Settings
from hysparse.evals.journal import Journal
from hysparse.evals.models import GREEDY, LocalModel
from hysparse.evals.run import run_tasks
from hysparse.options import EngineOptions
from hysparse.stream import Output, Stream
from hysparse.training.data import find_files

LOOK_UP = "ruler-style/single-2"
TASKS = (LOOK_UP, "ruler-style/multikey-1", "ruler-style/variables")
# A key of the report, whether a text comes before the request, and whether its tool is offered.
_TOOL_REQUESTS = ("tool_calls", False, True), ("far_tool_calls", True, True), ("invented_calls", True, False)
_ALL_SAMPLES_UP_TO = 32 * 1024  # tokens; past that, samples are fewer in proportion
_ANY_CALL = re.compile(r'tool_call|"(arguments|parameters)":', re.IGNORECASE)
_EDITED_TOKENS = 64
_AT_ONCE = 8


def judge(settings: Conversion, samples: int, lengths: Sequence[int], watcher: Watcher) -> dict[str, Any]:
    """For the teacher, and the student before and after training. `lengths` ascend."""
    output = Path(settings.output).expanduser()
    after = EngineOptions(model=str(output), device=settings.device)
    models = {"teacher": dataclasses.replace(after, model=str(locate(after)))}
    models |= {"before": dataclasses.replace(after, model=str(output / UNDISTILLED)), "after": after}
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as temporary:
        exam = _Exam(settings, samples, Path(temporary) / "held-out.txt")
        for done, (name, options) in enumerate(models.items(), 1):
            untrained = name == "after" and not settings.steps
            results[name] = dict(results["before"]) if untrained else exam.take(options, lengths)
            watcher.advance("Judging", done, len(models))
    return results


class _Exam:
    """The teacher takes it first, and so writes the replies that the others are compared with."""

    def __init__(self, settings: Conversion, samples: int, file: Path) -> None:
        self._settings, self._samples = settings, samples
        text = joined_text(held_out_documents(settings))
        self._files = [Path(each) for each in find_files(settings.held_out)] or [file]
        self._encoding = (settings.held_out and settings.encoding) or None
        if not settings.held_out:
            file.write_text(text, encoding="utf-8")
        prompts = Prompts(random.Random(f"{settings.seed} report"), text, held_out=True)
        self._chats = [prompts.chat() for _ in range(samples)]
        self._requests = {
            name: [prompts.tool_request(far=far, offered=offered) for _ in range(samples)]
            for name, far, offered in _TOOL_REQUESTS
        }
        self._replies: list[Row] = []

    def take(self, options: EngineOptions, lengths: Sequence[int]) -> dict[str, Any]:
        with Engine(options) as engine:
            context, result = engine.info.max_context, self._short(engine)
            result["long"] = [self._long(engine, length) for length in lengths if length <= context]
        # Past its context, a model is stretched as its users would stretch it. No position limits a student.
        for length in (length for length in lengths if length > context and not options.names_student):
            scaling = {"rope_type": "yarn", "factor": math.ceil(length / context)}
            scaling["original_max_position_embeddings"] = context
            with Engine(options, rope_scaling=json.dumps(scaling)) as engine:
                result["long"].append(self._long(engine, length) | {"rope_scaling": scaling})
        return result

    def _short(self, engine: Engine) -> dict[str, Any]:
        (perplexity,) = self._run(
            engine, ["perplexity"], self._settings.length, data=self._files, encoding=self._encoding
        )
        (retrieval,) = self._run(engine, [LOOK_UP], self._settings.length, max_tokens=32)
        result = {"perplexity": perplexity, "retrieval": retrieval} | dict.fromkeys(["agreement", *self._requests])
        if can_chat(engine.tokenizer):
            context, reply_tokens = engine.info.max_context, self._settings.reply_tokens
            self._replies = self._replies or list(converse(engine, self._chats, context, reply_tokens, None))
            result["agreement"] = _agreement(engine, self._replies)
            result |= {name: _calls(engine, requests) for name, requests in self._requests.items()}
        return result

    def _long(self, engine: Engine, length: int) -> dict[str, Any]:
        rows = self._run(engine, TASKS, length)
        return {"length": length, "tasks": rows, **_costs(engine, length)}

    def _run(self, engine: Engine, tasks: Sequence[str], length: int, **more: Any) -> list[Any]:
        """Questions keep their own filler: amid a manual on programming, teachers take "the code for" as source."""
        samples = math.ceil(self._samples * min(1, _ALL_SAMPLES_UP_TO / length))
        settings = Settings(lengths=[length], samples=samples, **more)
        rows = run_tasks(tasks, LocalModel(engine, think=False), settings, Journal(None), _AT_ONCE, lambda: None)
        return [dataclasses.asdict(row) for row in rows]


def _agreement(engine: Engine, replies: Sequence[Row]) -> float | None:
    """Of the tokens in the teacher's replies, the percentage that are this model's first choice."""
    scored = []
    for row in filter(Row.replies, replies):
        asked: dict[str, Any] = {"prompt_logprobs": True, "scored_tokens": len(row.replies()), "top_logprobs": 1}
        scored += engine.generate(row.ids, max_tokens=0, **asked).prompt_logprobs
    return 100 * sum(token.top[0].id == token.id for token in scored) / len(scored) if scored else None


def _calls(engine: Engine, requests: Sequence[Prompt]) -> float | None:
    """The percentage of requests that get the call that they ask for; where no tool is offered, any call."""
    asked: dict[str, Any] = {"think": False, "max_tokens": 96, "sampling": GREEDY}
    fitting = [
        each for each in requests if len(engine.encode(each.messages, tools=each.tools)) < engine.info.max_context
    ]
    streams = [engine.stream(each.messages, tools=each.tools, keep_special=not each.tools, **asked) for each in fitting]
    return 100 * sum(map(_has_call, fitting, map(Stream.result, streams))) / len(fitting) if fitting else None


def _has_call(request: Prompt, output: Output) -> bool:
    if not request.tools:  # then nothing parses the reply
        return _ANY_CALL.search(output.text) is not None
    wanted, functions = request.call, (call["function"] for call in output.tool_calls)
    assert wanted is not None
    return any(
        each["name"] == wanted.name and wanted.argument.lower() in each["arguments"].lower() for each in functions
    )


def _costs(engine: Engine, length: int) -> dict[str, float]:
    """Of a prompt of random tokens, and of the same with a few taken out of its middle."""
    ids = random.Random(0).choices(range(engine.tokenizer.size), k=length - 1)
    middle, seconds = length // 2, []
    for prompt in ids, ids[:middle] + ids[middle + _EDITED_TOKENS :]:
        started = time.perf_counter()
        usage = engine.generate(prompt, max_tokens=1).usage
        seconds.append(time.perf_counter() - started)
    cost = _native.estimate_cost(engine.options.to_native(engine.folder), length).model
    return {
        "first_token_seconds": seconds[0],
        "cache_bytes": cost.cache_bytes,
        "edit_seconds": seconds[1],
        "edit_recomputed": 100 * (1 - usage.cached_tokens / usage.prompt_tokens),
    }
