"""What engines report about themselves, in a form that adds up over replicas."""

from collections import Counter
from dataclasses import dataclass, field

from hysparse import Engine

_LOAD = ("running", "waiting", "preemptions", "cache_tokens", "awaiting_repair")
_REASONS = ("requested", "low_confidence", "out_of_range")


@dataclass
class Readings:
    gauges: Counter[str] = field(default_factory=Counter)  # by their names in `metrics.GAUGES`
    depths: Counter[int] = field(default_factory=Counter)  # tokens, by the layers that a skipping policy gave them
    fallbacks: Counter[str] = field(default_factory=Counter)  # requests that got full compute, by the reason

    @classmethod
    def of(cls, engine: Engine) -> "Readings":
        stats, readings = engine.stats(), cls()
        readings.gauges.update(
            {name: getattr(stats, name) for name in _LOAD}, cache_capacity=engine.info.cache_capacity
        )
        if (skipping := stats.skipping).depths:
            readings.gauges["drifting"] = int(skipping.drifting)
            readings.depths.update(dict(enumerate(skipping.depths)))
            readings.fallbacks.update({reason: getattr(skipping, f"{reason}_fallbacks") for reason in _REASONS})
        return readings

    def add(self, other: "Readings") -> None:
        self.gauges.update(other.gauges)
        self.depths.update(other.depths)
        self.fallbacks.update(other.fallbacks)
