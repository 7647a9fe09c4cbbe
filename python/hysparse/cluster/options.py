"""The shape of a cluster."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClusterOptions:
    replicas: int
    prefill_workers: int = 0
    address: str | None = None  # of a running Ray; None starts one here

    @property
    def workers(self) -> int:
        return self.replicas + self.prefill_workers
