"""`hysparse train`, which imports PyTorch only when it runs."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from hysparse.cli.terminal import note
from hysparse.error import Error
from hysparse.units import scaled

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as stages.0.steps=100."),
]


def train(recipe: Annotated[Path, typer.Argument(help="A YAML file.")], overrides: Overrides = None) -> None:
    """Train a model from a recipe, or resume doing so. Runs under torchrun too."""
    with pytorch("raise a stage's accumulate, or set recompute"):
        from hysparse import training
        from hysparse.training import processes

        settings = training.read_recipe(recipe, overrides or [])
        training.train(settings, _show)
        if processes.rank() == 0:
            note(f"The model is in {settings.output}")
        processes.leave()


@contextlib.contextmanager
def pytorch(to_save_memory: str) -> Iterator[None]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "yaml"))):
        raise Error("training needs PyTorch and Transformers: pip install 'hysparse[train]'")
    import torch
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    except torch.OutOfMemoryError:
        raise Error(f"out of GPU memory: {to_save_memory}", "out_of_memory") from None


def _show(entry: dict[str, Any]) -> None:
    second = f", MTP loss {entry['mtp_loss']:.4f}" if "mtp_loss" in entry else ""
    note(f"Step {entry['step']}: loss {entry['loss']:.4f}{second}, {scaled(entry['tokens_per_second'])} tokens/s")
