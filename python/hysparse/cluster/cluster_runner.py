"""Runs the server's orders on replicas."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

import ray
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from hysparse.cluster.calls import ATTEMPTS, NoWorkerError, WorkerLostError, call
from hysparse.cluster.placements import Route, blocks_of
from hysparse.options import EngineOptions
from hysparse.server.errors import ApiError
from hysparse.server.events import Event, Progress
from hysparse.server.readings import Readings
from hysparse.server.runner import Facts
from hysparse.server.service import Order
from hysparse.text.tokenizer import Tokenizer

_PATIENCE = 120  # seconds for a replica to take a request, as when the last one is being replaced
_SCRAPE_SECONDS = 5


class ClusterRunner:
    def __init__(
        self,
        replicas: DeploymentHandle[Any],
        prefill: DeploymentHandle[Any] | None,
        tokenizer: Tokenizer,
        options: EngineOptions,
    ) -> None:
        described = replicas.broadcast("describe").results()
        facts, weight_bytes = min(described, key=lambda each: each[0].cache_capacity)
        self.facts: Facts = replace(facts, model_name=options.model_name)
        self.tokenizer = tokenizer
        self._replicas = replicas
        self._prefill = prefill
        self._options = options
        self._retries = 0
        self._notes = [
            f"Ray: {ray.get_runtime_context().gcs_address}",
            f"Replicas: {len(described)}, each with that cache and {weight_bytes / 1e6:,.1f} MB of weights",
        ]
        if prefill is not None:
            parts = prefill.broadcast("weight_bytes").results()
            self._notes.append(f"Prefill workers: {len(parts)}, each with {parts[0] / 1e6:,.1f} MB of weights")

    async def run(self, order: Order, streamed: bool) -> AsyncGenerator[list[Event], None]:
        """If its replica dies, an order starts again on another, unless the client has seen some of its reply."""
        route = await asyncio.to_thread(self._route, order)
        accepted = written = False
        for _ in range(ATTEMPTS):
            try:
                async with contextlib.aclosing(
                    call(self._replicas.generate, _PATIENCE, route, order, streamed)
                ) as news:
                    async for events in news:
                        written |= any(not isinstance(event, Progress) for event in events)
                        if events or not accepted:
                            accepted = True
                            yield events
                return
            except NoWorkerError:
                raise ApiError("no replica is available", 503) from None
            except WorkerLostError:
                if written:
                    break
                self._retries += 1
        raise ApiError("the replica that was writing this reply has failed; send the request again", 503)

    def readings(self) -> Readings:
        """Sums over the workers that answer."""
        total = Readings(Counter(replicas=0, retries=self._retries))
        for each in _answers(self._replicas, "readings"):
            total.add(each)
        if self._prefill is not None:
            total.gauges["prefill_workers"] = len(_answers(self._prefill, "weight_bytes"))
        return total

    def notes(self) -> list[str]:
        return self._notes

    def _route(self, order: Order) -> Route:
        blocks = blocks_of(order.prompt, order.settings.cache_salt, self.facts.reuse)
        return Route(blocks, self.facts.cache_capacity, self._options.max_batch, self._options.max_queue)


def _answers(workers: DeploymentHandle[Any], method: str) -> list[Any]:
    try:
        results = workers.broadcast(method).results(timeout_s=_SCRAPE_SECONDS, return_exceptions=True)
    except (TimeoutError, RayServeException):
        return []
    return [each for each in results if not isinstance(each, Exception)]
