"""A process that holds the whole model, and decodes."""

import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from hysparse import Engine, EngineOptions
from hysparse.cluster.heap import keep_freed_blocks
from hysparse.cluster.local_ray import keep_worker_local
from hysparse.cluster.placements import Route
from hysparse.cluster.supplier import PageSupplier
from hysparse.server.engine_runner import EngineRunner
from hysparse.server.errors import ApiError, as_api_error
from hysparse.server.events import Event
from hysparse.server.readings import Readings
from hysparse.server.runner import Facts
from hysparse.server.service import Order

SPARE_CALLS = 32  # beside those that fill the engine's queue, so that it is the engine that refuses more


class Replica:
    def __init__(self, options: EngineOptions, prefill: DeploymentHandle[Any] | None, prefill_workers: int) -> None:
        keep_worker_local()
        keep_freed_blocks()
        name = f"replica-{serve.get_replica_context().rank.rank}"  # a replacement takes the rank over
        cache_dir, trace = options.cache_dir, options.trace
        options = replace(
            options, cache_dir=cache_dir and cache_dir / name, trace=trace and trace.with_stem(f"{trace.stem}-{name}")
        )
        engine = Engine(options, accept_pages=prefill is not None)
        # One reads each generation, and one waits for its admission or stores its pages.
        threads = ThreadPoolExecutor(2 * (options.max_batch + options.max_queue + SPARE_CALLS))
        self._supplier = (
            None if prefill is None else PageSupplier(prefill, prefill_workers, engine.info.overlap, threads)
        )
        self._runner = EngineRunner(engine, threads, self._supplier.supply if self._supplier else None)
        self._weight_bytes = engine.info.weight_bytes

    async def describe(self) -> tuple[Facts, int]:
        return self._runner.facts, self._weight_bytes

    async def readings(self) -> Readings:
        readings = self._runner.readings()
        readings.gauges.update(self._supplier.gauges if self._supplier else {}, replicas=1)
        return readings

    async def generate(self, _: Route, order: Order, streamed: bool) -> AsyncIterator[list[Event] | ApiError]:
        """An error is yielded: Ray would log one that is raised, and it may quote the request."""
        try:
            async with contextlib.aclosing(self._runner.run(order, streamed)) as news:
                async for events in news:
                    yield events
        except Exception as error:
            yield as_api_error(error)
