"""Starting and stopping the workers."""

import contextlib
import logging
import os
import re
import socket
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import ray
from ray import serve

from hysparse import _native
from hysparse.checkpoint import locate, state_limits
from hysparse.cluster.cluster_runner import ClusterRunner
from hysparse.cluster.local_ray import start_local_ray
from hysparse.cluster.options import ClusterOptions
from hysparse.cluster.prefill_worker import PrefillWorker
from hysparse.cluster.replica import SPARE_CALLS, Replica
from hysparse.cluster.router import ContextRouter
from hysparse.error import Error
from hysparse.options import EngineOptions
from hysparse.text.tokenizer import Tokenizer

_KNOCK_SECONDS = 10
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


@contextlib.contextmanager
def deploy(options: EngineOptions, cluster: ClusterOptions, name: str) -> Iterator[ClusterRunner]:
    """An application of the same `name` that is still running is replaced."""
    # On another Ray, this process needs only the tokenizer. On its own, it downloads once for all workers.
    folder = locate(replace(options, random_weights=True) if cluster.address else options)
    _native.estimate_cost(options.to_native(folder), 1)  # refuses a broken model before Ray starts
    tokenizer = Tokenizer(folder)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)  # Serve resets levels
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        _connect(cluster)
        shared, resources = _share(options.with_whole_paths(), cluster)
        serve.start(proxy_location="Disabled", logging_config=_LOGGING)
        if cluster.address:
            cleanup.callback(serve.delete, name)
        try:
            replicas = serve.run(_application(shared, cluster, resources), name=name, route_prefix=None)
        except RuntimeError as error:
            raise Error(f"a worker did not start: {_cause(name) or error}", "device") from None
        prefill = serve.get_deployment_handle(PrefillWorker.__name__, name) if cluster.prefill_workers else None
        state_limits(options)
        yield ClusterRunner(replicas, prefill, tokenizer, options)


def _connect(cluster: ClusterOptions) -> None:
    if cluster.address is None:
        return start_local_ray(cluster.workers)
    try:
        _knock(cluster.address)
        ray.init(cluster.address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise Error(f"cannot join Ray at {cluster.address}: {error}") from None


def _knock(address: str) -> None:
    """Ray itself would try a closed port for minutes."""
    if address == "auto":
        return
    parts = urlsplit(f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError("an address is HOST:PORT, or auto")
    socket.create_connection((parts.hostname, parts.port), _KNOCK_SECONDS).close()


def _share(options: EngineOptions, cluster: ClusterOptions) -> tuple[EngineOptions, dict[str, int]]:
    """Each worker's settings, and what Ray sets aside for it."""
    total = ray.cluster_resources()
    gpus = int(total.get("GPU", 0))
    on_gpu = options.device == "cuda" or (options.device == "auto" and gpus > 0)
    if cluster.address:
        threads = options.threads or 1
        return replace(options, threads=threads), {"num_cpus": threads, "num_gpus": int(on_gpu)}
    if on_gpu and gpus < cluster.workers:
        raise Error(f"each of the {cluster.workers} workers needs a GPU, and this machine has {gpus}", "device")
    threads = options.threads or max(1, len(os.sched_getaffinity(0)) // cluster.workers)
    memory = options.memory or (None if on_gpu else int(total["memory"]) // (cluster.workers + 1))
    return replace(options, threads=threads, memory=memory), {"num_cpus": 0, "num_gpus": int(on_gpu)}


def _application(options: EngineOptions, cluster: ClusterOptions, resources: dict[str, int]) -> serve.Application:
    common: dict[str, Any] = {
        "ray_actor_options": resources,
        "logging_config": _LOGGING,
        "health_check_period_s": 2,
        "max_constructor_retry_count": 1,
        "graceful_shutdown_wait_loop_s": 0.1,  # the server has drained by then
    }
    prefill = None
    if cluster.prefill_workers:
        workers = serve.deployment(
            PrefillWorker, num_replicas=cluster.prefill_workers, max_ongoing_requests=1, **common
        )
        prefill = workers.bind(options)
    replicas = serve.deployment(
        Replica,
        num_replicas=cluster.replicas,
        max_ongoing_requests=options.max_batch + options.max_queue + SPARE_CALLS,
        request_router_config={"request_router_class": ContextRouter},
        **common,
    )
    return replicas.bind(options, prefill, cluster.prefill_workers)


def _cause(name: str) -> str:
    """The last line of the traceback that Ray keeps for a deployment that failed."""
    application = serve.status().applications.get(name)
    for deployment in application.deployments.values() if application else ():
        if found := re.findall(r"^[\w.]*Error: (.*)", deployment.message, re.MULTILINE):
            return str(found[-1])
    return ""
