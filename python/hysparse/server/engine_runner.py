"""Runs orders on an engine in this process."""

import asyncio
import contextlib
import logging
from array import array
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Executor

from hysparse import Engine, Stream
from hysparse.server.errors import ApiError, as_api_error
from hysparse.server.events import Event, Progress
from hysparse.server.job import Job
from hysparse.server.reader import Readers
from hysparse.server.readings import Readings
from hysparse.server.runner import Facts
from hysparse.server.service import Order

Supplier = Callable[[Stream, "array[int]"], Coroutine[None, None, None]]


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
        self._readers = Readers(engine)

    async def run(self, order: Order, streamed: bool) -> AsyncGenerator[list[Event], None]:
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[list[Event] | ApiError | None] = asyncio.Queue()

        def post(news: list[Event] | ApiError | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, news)

        def read(job: Job) -> None:
            """Of a reply that is not streamed, only progress wakes the event loop before its end."""
            try:
                held: list[Event] = []
                for event in job.events(streamed):
                    if streamed or isinstance(event, Progress):
                        post([event])
                    else:
                        held.append(event)
                post(held)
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
        settings = order.settings
        reader = self._readers.make(order.prompt, settings, order.rules)
        stream = self._engine.stream(
            order.prompt,
            max_tokens=settings.max_tokens,
            sampling=settings.sampling,
            stop_tokens=settings.stop_tokens,
            ignore_eos=settings.ignore_eos,
            top_logprobs=settings.top_logprobs or 0,
            prompt_logprobs=settings.echo and settings.top_logprobs is not None,
            masked=reader.masks.needed,
            keep_special=reader.markers,
            cache_salt=settings.cache_salt,
            full_compute=settings.full_compute,
            awaits_pages=self._supplier is not None,
        )
        return Job(stream, order.prompt, settings, self._readers.vocabulary, reader)
