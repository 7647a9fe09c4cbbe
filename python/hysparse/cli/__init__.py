"""The `hysparse` command."""

import io
import sys
from typing import Annotated

import typer

import hysparse
from hysparse.cli.bench import bench
from hysparse.cli.calibrate import calibrate
from hysparse.cli.convert import convert
from hysparse.cli.cost import cost
from hysparse.cli.eval import eval
from hysparse.cli.models import models
from hysparse.cli.options import with_settings
from hysparse.cli.prune import prune
from hysparse.cli.quantize import quantize
from hysparse.cli.run import run
from hysparse.cli.serve import serve
from hysparse.cli.train import train
from hysparse.error import Error

app = typer.Typer(help="Run long-context language models on CPUs and NVIDIA GPUs.", add_completion=False)
for command in (run, serve, cost, bench, eval, calibrate, quantize, prune, train, convert, models):
    app.command()(with_settings(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print("hysparse", hysparse.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model can write what the terminal's encoding lacks
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="hysparse", standalone_mode=False))
    except typer.TyperException as error:
        print("hysparse:", *error.format_message().split(), file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        sys.exit(f"hysparse: {error.filename}: {error.strerror}" if error.filename else f"hysparse: {error}")
    except MemoryError:
        sys.exit("hysparse: out of memory")
    except Error as error:
        sys.exit(f"hysparse: {error}")
