"""The `hysparse` command."""

import sys
from collections.abc import Callable

import typer

from hysparse.cli.options import with_settings
from hysparse.error import Error

app = typer.Typer(
    help="Run long-context language models on CPUs and NVIDIA GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS: list[Callable[..., None]] = []
for command in COMMANDS:
    app.command()(with_settings(command))


def main() -> None:
    try:
        app(prog_name="hysparse")
    except (Error, OSError) as error:
        sys.exit(f"hysparse: {error}")
