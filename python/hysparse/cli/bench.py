"""`hysparse bench`: time the engine."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from hysparse import _native
from hysparse.bench.lengths import time_lengths
from hysparse.bench.mixed import time_arrival
from hysparse.bench.report import Report
from hysparse.bench.reuse import replay_trace, time_edits
from hysparse.cli.options import parse_tokens
from hysparse.cli.outputs import Force, seal
from hysparse.cli.terminal import check_plot, killed_by_ctrl_c, print_table
from hysparse.error import Error
from hysparse.options import EngineOptions
from hysparse.units import scaled


def bench(
    options: EngineOptions,
    workload: Annotated[
        Literal["lengths", "edit", "trace", "mixed"],
        typer.Argument(
            help="lengths: first token, decode rate and memory. edit: first token after edits and an append. "
            "trace: an agent's session, with each kind of reuse. mixed: a long prompt arrives while others decode."
        ),
    ] = "lengths",
    context: Annotated[str, typer.Option(metavar="TOKENS,...", help="Lengths, such as 4k,128k,1M.")] = "1k,4k",
    batch: Annotated[str, typer.Option(metavar="N,...", help="lengths, mixed: sequences that decode at once.")] = "1",
    decode_tokens: Annotated[int, typer.Option(min=1, help="lengths: steps of decoding to time.")] = 64,
    measure_up_to: Annotated[
        int | None,
        typer.Option(parser=parse_tokens, metavar="TOKENS", help="lengths: extrapolate longer contexts by FLOPs."),
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="trace: requests in the session.")] = 24,
    modes: Annotated[str, typer.Option(help="trace: the kinds of reuse to compare.")] = "off,prefix,full",
    as_json: Annotated[bool, typer.Option("--json", help="Print one object.")] = False,
    plot: Annotated[Path | None, typer.Option(help="lengths: draw the results in this PNG or SVG file.")] = None,
    force: Force = False,
) -> None:
    """Time the engine on random token ids. A preset or a bare config.json gets random weights."""
    contexts = sorted({parse_tokens(each) for each in context.split(",")})
    batches = sorted({parse_tokens(each) for each in batch.split(",")})
    if plot and workload != "lengths":
        raise Error("only the lengths workload has a plot")
    if plot:
        check_plot(plot, [], force)
    options = options.or_bundled()
    if options.model_name in _native.preset_names() or Path(options.model_name).is_file():
        options = dataclasses.replace(options, random_weights=True)
    with killed_by_ctrl_c():
        if workload == "lengths":
            report = time_lengths(options, contexts, batches, decode_tokens, measure_up_to or contexts[-1])
        elif workload == "edit":
            report = time_edits(options, contexts)
        elif workload == "trace":
            report = replay_trace(options, contexts, turns, modes.split(","))
        else:
            report = time_arrival(options, contexts, batches)
    if as_json:
        print(json.dumps(dataclasses.asdict(report)))
    else:
        _print(report)
    if plot:
        from hysparse.bench.plot import draw

        draw([report], plot)
        seal(plot)


def _print(report: Report) -> None:
    columns = list(dict.fromkeys(name for row in report.rows for name in row))
    header = [name.replace("_per_s", "/s").removesuffix("_s").removesuffix("_bytes") for name in columns]
    rows = [[_cell(name, row.get(name)) for name in columns] for row in report.rows]
    print_table(report.title(), [name.replace("_", "\n") for name in header], rows)
    if report.limits:
        flops, traffic = scaled(report.limits["flops_per_s"], "FLOP/s"), scaled(report.limits["bytes_per_s"], "B/s")
        print(f"Shares are of limits measured in this run: {flops} in a matrix product, {traffic} in a copy.")


def _cell(name: str, value: object) -> str:
    if not isinstance(value, int | float):
        return str(value or "")
    if name.endswith("_bytes"):
        return scaled(value, "B")
    if name.endswith("_share"):
        return f"{value:.1%}"
    if name.endswith("_per_s"):
        return scaled(value)
    if name.endswith("_s"):
        return f"{value:.3f} s"
    return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
