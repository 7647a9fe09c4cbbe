"""A Ray that only this machine can reach, and that reaches for nothing outside it.

Ray has no settings for some of that. Its version is pinned, and a test looks at the sockets.
"""

import ipaddress
import logging
import os
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",  # workers share the cores, so a probe can be slow
    "RAY_worker_niceness": "0",  # by default any other program would take the workers' cores
    # Despite its name, on Linux too: Ray then listens on loopback, and does not look for a route to the internet.
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
}


def start_local_ray(cpus: int) -> None:
    os.environ.update(_ENVIRONMENT)
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with the dashboard and statistics off, Ray starts their process, which asks clouds' metadata addresses
    # where it runs. So does its search for TPUs.
    with mock.patch.object(node.Node, "start_api_server", lambda self, **_: setattr(self, "_webui_url", "")):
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
