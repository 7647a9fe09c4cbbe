"""`hysparse bench`: time the engine."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from hysparse import _native
from hysparse.bench.report import Report
from hysparse.checkpoint import locate
from hysparse.cli.options import parse_tokens
from hysparse.cli.outputs import Force, seal
from hysparse.cli.terminal import check_plot, killed_by_ctrl_c, print_table
from hysparse.error import Error
from hysparse.options import EngineOptions, assign


def bench(
    options: EngineOptions,
    workload: Annotated[
        Literal["lengths", "edit", "trace", "mixed", "clear", "skipping"],
        typer.Argument(
            help="lengths: first token, decode rate and memory. edit: first token after edits and an append. "
            "trace: an agent's session, with each kind of reuse. mixed: a long prompt arrives while others decode. "
            "clear: an early result is cleared, with splicing and without. skipping: what each of --methods saves."
        ),
    ] = "lengths",
    context: Annotated[str, typer.Option(metavar="TOKENS,...", help="Lengths, such as 4k,128k,1M.")] = "1k,4k",
    batch: Annotated[str, typer.Option(metavar="N,...", help="Sequences that decode at once.")] = "1",
    decode_tokens: Annotated[int, typer.Option(min=1, help="Steps of decoding to time.")] = 64,
    measure_up_to: Annotated[
        int | None,
        typer.Option(parser=parse_tokens, metavar="TOKENS", help="lengths: extrapolate longer contexts by FLOPs."),
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="trace: requests in the session.")] = 24,
    modes: Annotated[str, typer.Option(help="trace: the kinds of reuse to compare.")] = "off,prefix,full",
    methods: Annotated[str, typer.Option(help="skipping: such as fixed:0.4,selection:0.9:5.")] = "",
    rounds: Annotated[int, typer.Option(min=1, help="skipping: turns that each method takes.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object.")] = False,
    plot: Annotated[Path | None, typer.Option(help="lengths: draw the results in this PNG or SVG file.")] = None,
    force: Force = False,
) -> None:
    """Time the engine on random token ids. A preset or a bare config.json gets random weights."""
    settings = _native.BenchOptions()
    assign(
        settings,
        workload=workload,
        contexts=list({parse_tokens(each) for each in context.split(",")}),
        batches=list({parse_tokens(each) for each in batch.split(",")}),
        decode_tokens=decode_tokens,
        measure_up_to=measure_up_to,
        turns=turns,
        modes=modes.split(","),
        methods=methods.split(",") if methods else [],
        rounds=rounds,
    )
    if plot and workload != "lengths":
        raise Error("only the lengths workload has a plot")
    if plot:
        check_plot(plot, [], force)
    options = options.or_bundled()
    is_shape = options.model_name in _native.preset_names() or options.model_name.endswith(".json")
    options = dataclasses.replace(options, random_weights=options.random_weights or is_shape)
    native = options.to_native(locate(options, to_run=True))
    with killed_by_ctrl_c():
        report = Report(**json.loads(_native.run_benchmark(native, settings)) | {"model": options.model_name})
    if as_json:
        print(json.dumps(dataclasses.asdict(report)))
    else:
        _print(report)
    if plot:
        from hysparse.bench.plot import draw

        draw([report], plot)
        seal(plot)


def _print(report: Report) -> None:
    header, rows = report.table()
    print_table(report.title(), [name.replace(" ", "\n") for name in header], rows)
    if report.limits:
        print(report.about_limits())
