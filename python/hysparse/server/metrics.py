"""What the server counts, for Prometheus and the log. Neither sees any text."""

import logging
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from hysparse import Engine
from hysparse.server.events import Finished

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"hysparse_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"hysparse_{name}", meaning, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Requests ended; 499 is a hang-up", "path", "status")
        self._prompt = counter("prompt_tokens", "Prompt tokens of finished generations")
        self._cached = counter("cached_tokens", "Of those, the ones that were cached")
        self._completion = counter("completion_tokens", "Tokens of finished generations")
        self._duration = histogram("request_seconds", "From a request's arrival to its end")
        self._prefill = histogram("prefill_seconds", "Of finished generations")
        for name, meaning, read in (
            ("running", "Generations in the batch", lambda: engine.stats().running),
            ("waiting", "Generations in the queue", lambda: engine.stats().waiting),
            ("preemptions", "Times that a generation gave way", lambda: engine.stats().preemptions),
            ("cache_tokens", "Tokens cached in memory", lambda: engine.stats().cache_tokens),
            ("cache_capacity", "Tokens that fit in memory", lambda: engine.info.cache_capacity),
        ):
            Gauge(f"hysparse_{name}", meaning, registry=registry).set_function(read)

    def record(self, path: str, status: int, seconds: float, ends: Sequence[Finished]) -> None:
        prompt = sum(end.prompt_tokens for end in ends)
        cached = sum(end.cached_tokens for end in ends)
        completion = sum(end.completion_tokens for end in ends)
        self._requests.labels(path, status).inc()
        self._prompt.inc(prompt)
        self._cached.inc(cached)
        self._completion.inc(completion)
        self._duration.observe(seconds)
        for end in ends:
            self._prefill.observe(end.prefill_seconds)
        logging.getLogger(__name__).info(
            "%s %d in %.2f s: %d prompt tokens, %d cached, %d written",
            path,
            status,
            seconds,
            prompt,
            cached,
            completion,
        )
