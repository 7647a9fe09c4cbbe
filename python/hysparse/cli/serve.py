"""`hysparse serve`."""

import os
import re
from typing import Annotated, Any

import typer

from hysparse.cli.options import parse_size
from hysparse.cluster.options import ClusterOptions
from hysparse.error import Error
from hysparse.options import EngineOptions


def _cluster(description: str, **limits: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="Cluster", **limits)


def serve(
    options: EngineOptions,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help="Clients must send one; each has its own cache. Repeatable. By default $HYSPARSE_API_KEY."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="A web page's origin that may use the server. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name that a proxy passes on as Host. Repeatable.")
    ] = None,
    max_body: Annotated[int, typer.Option(parser=parse_size, metavar="SIZE", help="The largest request.")] = 32 << 20,
    heartbeat: Annotated[float, typer.Option(min=0.01, help="Seconds that a stream may be silent.")] = 10,
    drain_timeout: Annotated[int, typer.Option(min=0, help="Seconds that requests get to end after SIGTERM.")] = 60,
    replicas: Annotated[int | None, _cluster("Copies of the model, each on a device of its own.", min=1)] = None,
    prefill_workers: Annotated[int, _cluster("Processes that only prefill, each on its own device.", min=0)] = 0,
    ray_address: Annotated[str | None, _cluster("A running Ray; by default one starts here.")] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a page to chat on."""
    from hysparse.server.options import ServerOptions
    from hysparse.server.run import run  # slow to import

    # Read here, since the option's parser would take an empty variable for none.
    keys = tuple(api_key or (each for each in [os.environ.get("HYSPARSE_API_KEY")] if each is not None))
    if not all(key.strip() for key in keys):
        raise Error("an empty --api-key or HYSPARSE_API_KEY would let everyone in: give a key, or leave it out")
    origins = tuple(origin.lower().removesuffix("/") for origin in allow_origin or ())
    if bad := [origin for origin in origins if not re.fullmatch(r"\*|null|[\w+.-]+://[^/]+", origin)]:
        raise Error(f"{bad[0]} is not an origin, such as https://example.org or http://localhost:3000")
    settings = ServerOptions(host, port, keys, max_body, heartbeat, drain_timeout, origins, tuple(allow_host or ()))
    wanted = replicas or prefill_workers or ray_address
    cluster = ClusterOptions(replicas or 1, prefill_workers, ray_address) if wanted else None
    run(options, settings, cluster)
