"""`hysparse train` and `hysparse convert`, which import PyTorch only when they run."""

import contextlib
import importlib.util
import json
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from hysparse.cli.options import Encoding, parse_tokens
from hysparse.cli.terminal import note, print_table
from hysparse.error import Error
from hysparse.evals.run import check_data
from hysparse.units import scaled

_MODELS = {"teacher": "teacher", "before": "student before", "after": "student after", "scratch": "from scratch"}

Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as optimizer.lr=1e-3.")
]


def train(recipe: Annotated[Path, typer.Argument(help="A YAML file.")], overrides: Overrides = None) -> None:
    """Train a model from a recipe, or resume doing so. Runs under torchrun too."""
    with _pytorch():
        from hysparse import training
        from hysparse.training import processes

        settings = training.read_recipe(recipe, overrides or [])
        training.train(settings, _show)
        if processes.rank() == 0:
            note(f"The model is in {settings.output}")
        processes.leave()


def convert(
    model: Annotated[str, typer.Argument(help="The teacher: a Llama- or Qwen-style checkpoint folder or Hub id.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new folder, or a run to resume.")],
    overrides: Overrides = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Text to distil on; by default Python's library. Repeatable."),
    ] = None,
    held_out: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="Text to judge on; by default Python's language reference."),
    ] = None,
    encoding: Encoding = None,
    steps: Annotated[int, typer.Option(min=1)] = 1000,
    length: Annotated[int, typer.Option(parser=parse_tokens, metavar="TOKENS", help="Of each row.")] = 2048,
    batch: Annotated[int, typer.Option(min=1, help="Rows in a step.")] = 4,
    samples: Annotated[int, typer.Option(min=0, help="For each figure of the report; 0 for no report.")] = 50,
    scratch: Annotated[bool, typer.Option("--scratch", help="Also distil a student from random weights.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as one object.")] = False,
) -> None:
    """Start a HySparse2 student from a model's weights, distil it, and report what it keeps."""
    with _pytorch(), tempfile.TemporaryDirectory() as temporary:
        from hysparse.training import convert, processes, recipe

        fields = {
            "teacher": model,
            "output": str(output),
            "encoding": encoding or "",
            "data": {"files": data or [str(Path(sysconfig.get_path("stdlib")) / "*.py")]},
            "stages": [{"steps": steps, "length": length, "batch": batch}],
            "optimizer": {"lr": 1e-3, "adam_lr": 1e-3},
        }
        settings = recipe.make_recipe(fields, overrides or [])
        held_out = held_out or [_language_reference(Path(temporary))]
        check_data(["perplexity"], held_out, encoding)
        folders = convert.distil(settings, scratch, _show)
        first = processes.rank() == 0
        processes.leave()
        if first:
            note(f"The student is in {output}, after {settings.tokens:,} tokens")
        if first and samples:
            _print_report(convert.judge(folders, held_out, length, samples, settings), as_json)


def _language_reference(folder: Path) -> Path:
    from pydoc_data.topics import topics

    (folder / "reference.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    return folder / "reference.txt"


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    rows = [
        [_MODELS[name], f"{each['perplexity']['value']:.2f}", f"{each['retrieval']['value']:.0f}%"]
        for name, each in report.items()
    ]
    print_table("On held-out text", ["model", "perplexity", "retrieval"], rows)


@contextlib.contextmanager
def _pytorch() -> Iterator[None]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "yaml"))):
        raise Error("training needs PyTorch and Transformers: pip install 'hysparse[train]'")
    import torch
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    except torch.OutOfMemoryError:
        raise Error("out of GPU memory: raise a stage's accumulate, or set recompute", "out_of_memory") from None


def _show(entry: dict[str, Any]) -> None:
    second = f", MTP loss {entry['mtp_loss']:.4f}" if "mtp_loss" in entry else ""
    note(f"Step {entry['step']}: loss {entry['loss']:.4f}{second}, {scaled(entry['tokens_per_second'])} tokens/s")
