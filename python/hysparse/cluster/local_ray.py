"""A Ray that only this machine can reach, and that reaches for nothing outside it.

Ray has no settings for some of that. Its version is pinned, and a test looks at the sockets.
"""

import ipaddress
import logging
import os
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, utils

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",  # workers share the cores, so a probe can be slow
    "RAY_worker_niceness": "0",  # by default any other program would take the workers' cores
    # Despite its name, on Linux too: Ray then listens on loopback, and does not look for a route to the internet.
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    # Ray's chores would take a sixth of a core from the workers. Nothing reads its metrics or its record of tasks.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_free_objects_period_milliseconds": "0",  # so that pages pass through memory that is mapped already
}


def start_local_ray(cpus: int) -> None:
    os.environ.update(_ENVIRONMENT)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with the dashboard and statistics off, Ray starts their process, which asks clouds' metadata addresses
    # where it runs. So does its search for TPUs.
    with (
        mock.patch.object(node.Node, "start_api_server", lambda self, **_: setattr(self, "_webui_url", "")),
        mock.patch.object(node.Node, "start_monitor"),  # the autoscaler
        # Ray's agent then collects no statistics of the machine.
        mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        ray.init("local", num_cpus=cpus, resources={"TPU": 0}, include_dashboard=False, logging_level=logging.ERROR)


def keep_worker_local() -> None:
    """Call it while a deployment is constructed. Serve then opens a port, on all interfaces whatever Ray's own use."""
    from ray.serve._private import replica

    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if not ipaddress.ip_address(host).is_loopback:
        return
    add_port: Any = replica.add_port_to_grpc_server  # type: ignore[attr-defined]

    def add_local_port(server: Any, _: str) -> Any:
        return add_port(server, f"[{host}]:0" if ":" in host else f"{host}:0")

    replica.add_port_to_grpc_server = add_local_port  # type: ignore[attr-defined]
