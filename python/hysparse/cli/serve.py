"""`hysparse serve`."""

from typing import Annotated, Any

import typer

from hysparse.cli.options import parse_size
from hysparse.cluster.options import ClusterOptions
from hysparse.options import EngineOptions


def _cluster(description: str, **limits: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Cluster", **limits)


def serve(
    options: EngineOptions,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="HYSPARSE_API_KEY", help="Clients must send it.")] = None,
    max_body: Annotated[int, typer.Option(parser=parse_size, metavar="SIZE", help="The largest request.")] = 32 << 20,
    heartbeat: Annotated[float, typer.Option(min=0.01, help="Seconds that a stream may be silent.")] = 10,
    drain_timeout: Annotated[int, typer.Option(min=0, help="Seconds that requests get to end after SIGTERM.")] = 60,
    replicas: Annotated[int | None, _cluster("Copies of the model, each on a device of its own.", min=1)] = None,
    prefill_workers: Annotated[int, _cluster("Processes that only prefill, each on its own device.", min=0)] = 0,
    ray_address: Annotated[str | None, _cluster("A running Ray; by default one starts here.")] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs."""
    from hysparse.server.options import ServerOptions
    from hysparse.server.run import run  # slow to import

    wanted = replicas or prefill_workers or ray_address
    cluster = ClusterOptions(replicas or 1, prefill_workers, ray_address) if wanted else None
    run(options, ServerOptions(host, port, api_key, max_body, heartbeat, drain_timeout), cluster)
