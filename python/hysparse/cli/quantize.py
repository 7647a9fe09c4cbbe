"""`hysparse quantize`: write a smaller checkpoint, and say what that costs in quality."""

import dataclasses
from typing import Annotated, Literal

import typer

from hysparse import _native
from hysparse.checkpoint import locate_whole
from hysparse.cli.compression import AsJson, HeldOutText, HeldOutTokens, Output, held_out_ids, report_cost
from hysparse.cli.options import Encoding, only
from hysparse.cli.outputs import tidy_when_stopped
from hysparse.cli.terminal import note, progress_bar
from hysparse.options import EngineOptions, WeightFormat


def quantize(
    options: Annotated[EngineOptions, only("device", "dtype", "group_size", "threads")],
    model: Annotated[str, typer.Argument(help="A checkpoint folder or a Hub id.")],
    to: Annotated[Literal["fp8", "int8", "int4"], typer.Option(help="The weights' new format.")],
    output: Output,
    experts: Annotated[WeightFormat | None, typer.Option(help="Another format for routed experts.")] = None,
    text: HeldOutText = None,
    text_tokens: HeldOutTokens = 4096,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint with quantised weights."""
    options = dataclasses.replace(options, model=model)
    source = locate_whole(options)
    ids = held_out_ids(source, text, text_tokens, encoding)
    formats = dataclasses.replace(options, quantize=to, quantize_experts=experts).to_native(source).quantize
    with tidy_when_stopped(), progress_bar("Quantising") as advance:
        _native.quantize_checkpoint(str(source), str(output), formats, advance)
    if "int4" in (to, experts) and not options.group_size:
        note("This mixture of four to six bits is for hysparse. For Transformers or vLLM, add --group-size 128.")
    report_cost(options, source, output, ids, as_json)
