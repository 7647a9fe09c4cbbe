"""`hysparse serve`."""

from typing import Annotated

import typer

from hysparse.cli.options import parse_size
from hysparse.options import EngineOptions


def serve(
    options: EngineOptions,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="HYSPARSE_API_KEY", help="Clients must send it.")] = None,
    max_body: Annotated[int, typer.Option(parser=parse_size, metavar="SIZE", help="The largest request.")] = 32 << 20,
    heartbeat: Annotated[float, typer.Option(min=0.01, help="Seconds that a stream may be silent.")] = 10,
    drain_timeout: Annotated[int, typer.Option(min=0, help="Seconds that requests get to end after SIGTERM.")] = 60,
) -> None:
    """Serve OpenAI's and Anthropic's APIs."""
    from hysparse.server.options import ServerOptions
    from hysparse.server.run import run  # slow to import

    run(options, ServerOptions(host, port, api_key, max_body, heartbeat, drain_timeout))
