"""Gives Ray Serve the choices of `Placements`. It runs in the process that takes the clients' requests."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from hysparse.cluster.placements import Placements


class ContextRouter(RequestRouter):
    """Expects a request's first argument to be its `Route`."""

    queue_len_response_deadline_s = 1  # a busy replica is slow to answer a probe

    def initialize_state(self, **_: Any) -> None:
        self._placements: Placements[ReplicaID] = Placements()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        request = pending_request.metadata.internal_request_id
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        chosen = self._placements.place(request, pending_request.args[0], list(replicas))
        # Ray reports no completion for a request that is cancelled before it is sent.
        pending_request.future.add_done_callback(
            lambda future: self._placements.release(request, chosen) if future.cancelled() else None
        )
        # With a second choice, Ray would take it whenever the first is slow to answer a probe.
        pending_request.routing_context.should_backoff = True
        return [[replicas[chosen]]]

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        self._placements.release(internal_request_id, replica_id)
