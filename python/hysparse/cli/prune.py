"""`hysparse prune`: write a checkpoint with sparse weights, and say what that costs in quality."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer

from hysparse import _native
from hysparse.checkpoint import locate_whole
from hysparse.cli.compression import AsJson, HeldOutText, HeldOutTokens, Output, held_out_ids, report_cost
from hysparse.cli.options import Encoding, only
from hysparse.cli.outputs import tidy_when_stopped
from hysparse.cli.terminal import progress_bar
from hysparse.options import EngineOptions
from hysparse.text.documents import Document, read_documents
from hysparse.text.tokenizer import Tokenizer

_PATTERNS = {"2:4": "two_of_four", "4:8": "four_of_eight", "channel": "channel", "block": "block"}


def prune(
    options: Annotated[EngineOptions, only("model", "device", "dtype", "group_size", "threads")],
    data: Annotated[list[Path], typer.Option(metavar="FILE", help="Text or JSONL to score weights on; may repeat.")],
    pattern: Annotated[Literal["2:4", "4:8", "channel", "block"], typer.Option(help="Which weights go together.")],
    output: Output,
    sparsity: Annotated[float, typer.Option(help="The share that goes, for channel and block.")] = 0.5,
    quantize: Annotated[Literal["none", "int4"], typer.Option(help="Also quantise the weights that stay.")] = "none",
    dense: Annotated[bool, typer.Option("--dense", help="Write the zeros too, for other engines.")] = False,
    data_tokens: Annotated[int, typer.Option(min=1, help="How much of the data to run.")] = 16384,
    text: HeldOutText = None,
    text_tokens: HeldOutTokens = 4096,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint without the weights that matter least on your data."""
    source = locate_whole(options.or_bundled())
    samples = _samples(Tokenizer(source), read_documents(data, encoding), data_tokens)
    ids = held_out_ids(source, text, text_tokens, encoding)
    wanted = _native.PruneOptions()
    wanted.pattern = _native.PrunePattern[_PATTERNS[pattern]]
    wanted.sparsity, wanted.int4, wanted.dense = sparsity, quantize == "int4", dense
    with tidy_when_stopped(), progress_bar("Scoring, then writing") as advance:
        _native.prune_checkpoint(options.to_native(source), samples, str(output), wanted, advance, advance)
    report_cost(options, source, output, ids, as_json)


def _samples(tokenizer: Tokenizer, documents: Iterable[Document], tokens: int) -> list[list[int]]:
    samples = []
    for document in documents:
        samples.append(document.encode(tokenizer)[:tokens])
        tokens -= len(samples[-1])
        if tokens == 0:
            break
    return samples
