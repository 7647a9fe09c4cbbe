"""What the server counts, for Prometheus and the log. Neither sees any text."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from hysparse.server.activity import describe
from hysparse.server.events import Progress
from hysparse.server.readings import Readings

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
GAUGES = {
    "running": "Generations in the batch",
    "waiting": "Generations in the queue",
    "preemptions": "Times that a generation gave way",
    "cache_tokens": "Tokens cached in memory",
    "awaiting_repair": "Spliced contexts that are yet to be read again",
    "cache_capacity": "Tokens that fit in memory",
    "drifting": "Engines whose recent requests are unlike their skipping policy's calibration data",
    "replicas": "Replicas that answer",
    "retries": "Generations begun again after their replica failed",
    "prefill_workers": "Prefill workers that answer",
    "received_tokens": "Tokens whose entries came from prefill workers",
    "lost_pieces": "Pieces of prompts whose prefill worker failed",
    "refused_pieces": "Pieces that a prefill worker refused, or whose pages a replica did",
}


class _EngineCollector(Collector):
    def __init__(self, read: Callable[[], Readings]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        readings = self._read()
        for name, value in readings.gauges.items():
            yield GaugeMetricFamily(f"hysparse_{name}", GAUGES[name], value)
        if not readings.depths:
            return
        depths = sorted(readings.depths.items())
        totals = list(itertools.accumulate(tokens for _, tokens in depths))
        buckets = list(zip([*(str(depth) for depth, _ in depths), "+Inf"], [*totals, totals[-1]], strict=True))
        layers = sum(depth * tokens for depth, tokens in depths)
        yield HistogramMetricFamily("hysparse_token_layers", "Layers that each token went through", buckets, layers)
        fallbacks = CounterMetricFamily("hysparse_fallbacks", "Generations given full compute", labels=["reason"])
        for reason, count in readings.fallbacks.items():
            fallbacks.add_metric([reason], count)
        yield fallbacks


class Metrics:
    def __init__(self, read: Callable[[], Readings]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"hysparse_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"hysparse_{name}", meaning, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Requests ended; 499 is a hang-up", "path", "status")
        self._prompt = counter("prompt_tokens", "Prompt tokens that were read or found cached")
        self._cached = counter("cached_tokens", "Of those, the ones that were cached")
        self._spliced = counter("spliced_tokens", "Of the cached ones, those that were spliced")
        self._completion = counter("completion_tokens", "Tokens that were written")
        self._duration = histogram("request_seconds", "From a request's arrival to its end")
        self._prefill = histogram("prefill_seconds", "Of each generation, to its first token")
        self._decode = histogram("decode_seconds", "Of each generation, after its first token")
        registry.register(_EngineCollector(read))

    def record(self, path: str, status: int, seconds: float, generations: Sequence[Progress]) -> None:
        """Generations that were cut short count with what they had done."""
        self._requests.labels(path, status).inc()
        self._duration.observe(seconds)
        for each in generations:
            self._prompt.inc(each.cached_tokens + each.computed_tokens)
            self._cached.inc(each.cached_tokens)
            self._spliced.inc(each.spliced_tokens)
            self._completion.inc(each.completion_tokens)
            if each.position == each.prompt_tokens:
                self._prefill.observe(each.prefill_seconds)
                self._decode.observe(each.decode_seconds)
        for counts in [f": {describe(each)}" for each in generations] or [""]:
            logging.getLogger(__name__).info("%s %d in %.2f s%s", path, status, seconds, counts)
