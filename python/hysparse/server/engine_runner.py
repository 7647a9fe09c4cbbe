"""Runs orders on an engine in this process."""

import asyncio
import contextlib
import logging
from array import array
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Executor
from dataclasses import replace

from hysparse import Engine, Stream
from hysparse.server.conversation import Conversation
from hysparse.server.dialect import Dialect
from hysparse.server.enforcement import enforced
from hysparse.server.errors import ApiError, as_api_error
from hysparse.server.events import Event
from hysparse.server.grammar import Constraint, needs_grammar, reply_grammar
from hysparse.server.job import Job
from hysparse.server.masks import Masks
from hysparse.server.readings import Readings
from hysparse.server.reply_parser import ReplyParser
from hysparse.server.runner import Facts
from hysparse.server.service import Order
from hysparse.server.syntax.detection import ReasoningSyntax
from hysparse.server.syntax.harmony import HarmonyParser
from hysparse.server.syntax.json_calls import Hermes
from hysparse.server.syntax.lark import Lark
from hysparse.server.vocabulary import Vocabulary

Supplier = Callable[[Stream, "array[int]"], Coroutine[None, None, None]]

_TAIL_TOKENS = 32  # hold a reasoning marker even if each token is a byte


class EngineRunner:
    """Each generation takes one of the workers. With a supplier, each awaits the pages that it brings."""

    def __init__(self, engine: Engine, workers: Executor, supplier: Supplier | None = None) -> None:
        info = engine.info
        self.tokenizer = engine.tokenizer
        self.facts = Facts(
            engine.options.model_name,
            f"{info.device_name}, {info.dtype.name}" + (f" ({info.why_not_cuda})" if info.why_not_cuda else ""),
            info.reuse.name,
            min(info.max_context, info.cache_capacity),
            info.cache_capacity,
        )
        self._engine = engine
        self._workers = workers
        self._supplier = supplier
        self._drifting = self._suggested_splicing = False
        self._dialect = Dialect(engine.tokenizer)
        self._vocabulary = Vocabulary(engine)
        calls, reasoning = self._dialect.calls, self._dialect.reasoning
        self._call_tokens = self._vocabulary.single_tokens([calls.opener, calls.closer, *calls.inner_markers])
        self._reasoning_tokens = self._vocabulary.single_tokens(
            [reasoning.opener, reasoning.closer] if reasoning else []
        )

    async def run(self, order: Order, streamed: bool) -> AsyncGenerator[list[Event], None]:
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[list[Event] | ApiError | None] = asyncio.Queue()

        def post(news: list[Event] | ApiError | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, news)

        def read(job: Job) -> None:
            """A reply that is not streamed wakes the event loop only at its end."""
            try:
                for events in ([event] for event in job.events()) if streamed else [list(job.events())]:
                    post(events)
                post(None)
            except Exception as error:
                post(as_api_error(error))

        job = await loop.run_in_executor(self._workers, self._start, order)
        with job.stream, contextlib.ExitStack() as cleanup:
            self._workers.submit(read, job)
            if self._supplier:
                cleanup.callback(asyncio.create_task(self._supplier(job.stream, order.prompt)).cancel)
            yield []
            end: list[Event] | ApiError | None = []
            while isinstance(end, list):
                # Whatever has piled up goes in one piece, so that a slow reader catches up.
                pile = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
                end = pile[-1]
                if events := [event for news in pile if isinstance(news, list) for event in news]:
                    yield events
        if end is not None:
            raise end
        self._advise()

    def readings(self) -> Readings:
        return Readings.of(self._engine)

    def notes(self) -> list[str]:
        return []

    def _advise(self) -> None:
        stats, log = self._engine.stats(), logging.getLogger(__name__)
        if stats.skipping.drifting and not self._drifting:
            log.warning("many recent requests are unlike the skipping policy's calibration data; calibrate it again")
        if stats.missed_splice and not self._suggested_splicing:
            log.warning(
                "an edited history was read again; --reuse splice would have kept %d more of its tokens, approximately",
                stats.missed_splice,
            )
        self._drifting, self._suggested_splicing = stats.skipping.drifting, stats.missed_splice > 0

    def _start(self, order: Order) -> Job:
        # A plain completion has no messages, so the grammar must not ask for their headers.
        shape, syntax = order.settings.shape, self._dialect.calls if order.rules else Hermes()
        rules = order.rules or Conversation([])
        reasoning = self._dialect.reasoning if order.rules and not rules.reply_start else None
        in_reasoning = reasoning is not None and self._opens_reasoning(order.prompt, reasoning)
        in_messages = self._dialect.speaks_harmony and order.rules is not None
        markers = self._call_tokens if rules.callable_tools() or in_messages else {}
        markers = markers | (self._reasoning_tokens if reasoning else {})
        constraint = None
        if needs_grammar(rules, shape):
            rules = replace(rules, tools=[enforced(tool, syntax) for tool in rules.callable_tools()])
            guidance = self._vocabulary.guidance
            lark = Lark({marker: token for marker, token in markers.items() if guidance.is_special_token(token)})
            constraint = Constraint(guidance, reply_grammar(lark, rules, shape, syntax, reasoning, in_reasoning))
        tools = rules.callable_tools()
        stop = () if shape else order.settings.stop  # what they cut would no longer have its shape
        parser = (
            HarmonyParser(tools, bool(rules.reply_start), stop)
            if in_messages
            else ReplyParser(reasoning, syntax if tools else None, tools, in_reasoning, not rules.parallel_calls, stop)
        )
        masks = Masks(constraint, order.settings, self._engine.eos_tokens, self._engine.info.vocab_size)
        return self._submit(order, parser, masks, set(markers.values()))

    def _opens_reasoning(self, prompt: "array[int]", syntax: ReasoningSyntax) -> bool:
        tail = self.tokenizer.decode(prompt[-_TAIL_TOKENS:], keep_special=True)
        return tail.rstrip().endswith(syntax.opener + syntax.label)

    def _submit(self, order: Order, parser: ReplyParser | HarmonyParser, masks: Masks, markers: set[int]) -> Job:
        settings = order.settings
        stream = self._engine.stream(
            order.prompt,
            max_tokens=settings.max_tokens,
            sampling=settings.sampling,
            stop_tokens=settings.stop_tokens,
            ignore_eos=settings.ignore_eos,
            top_logprobs=settings.top_logprobs or 0,
            prompt_logprobs=settings.echo and settings.top_logprobs is not None,
            masked=masks.needed,
            keep_special=markers,
            cache_salt=settings.cache_salt,
            full_compute=settings.full_compute,
            awaits_pages=self._supplier is not None,
        )
        return Job(stream, order.prompt, settings, self._vocabulary, parser, masks)
