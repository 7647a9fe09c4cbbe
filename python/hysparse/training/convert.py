"""`hysparse convert`: make a student, distil it, and judge it through the engine."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from hysparse.checkpoint import read_settings
from hysparse.engine import Engine
from hysparse.error import Error
from hysparse.evals.cases import Settings
from hysparse.evals.journal import Journal
from hysparse.evals.models import LocalModel
from hysparse.evals.run import run_tasks
from hysparse.training import processes
from hysparse.training.loading import find_checkpoint, load_weights
from hysparse.training.recipe import Recipe
from hysparse.training.run import Entry, check_output, train
from hysparse.training.student import FAMILIES, make_student, student_shape
from hysparse.training.trainer import copy_tokenizer

RETRIEVAL = "ruler-style/single-2"
_UNDISTILLED, _SCRATCH = "undistilled", "scratch"


def distil(recipe: Recipe, from_scratch: bool, report: Callable[[Entry], None]) -> dict[str, Path]:
    """Gives the folders of the teacher and of each student. The recipe's `model` changes the student's shape."""
    source, output = find_checkpoint(recipe.teacher), Path(recipe.output).expanduser()
    family = read_settings(source / "config.json").get("model_type")
    if family not in FAMILIES:
        raise Error(f"{source} is of type {family}, and convert takes {', '.join(FAMILIES)}", "checkpoint")
    teacher = load_weights(source)
    shape = student_shape(teacher) | recipe.model
    distilling = dataclasses.replace(recipe, start=str(output.resolve() / _UNDISTILLED))
    folders = {"teacher": source, "before": output / _UNDISTILLED, "after": output}
    processes.join(recipe.device)
    check_output(distilling)
    if processes.rank() == 0:
        torch.manual_seed(recipe.seed)
        make_student(teacher, shape).save_pretrained(folders["before"])
        copy_tokenizer(source, folders["before"])
    del teacher
    processes.meet()
    train(distilling, report)
    if from_scratch:
        folders["scratch"] = output / _SCRATCH
        train(dataclasses.replace(recipe, model=shape, output=str(folders["scratch"])), report)
    return folders


def judge(
    folders: dict[str, Path], held_out: Sequence[Path], length: int, samples: int, recipe: Recipe
) -> dict[str, Any]:
    """Perplexity on the held-out text, and retrieval of a number hidden in it. Also writes report.json."""
    settings = Settings(lengths=[length], data=list(held_out), encoding=recipe.encoding, samples=samples, max_tokens=32)
    torch.cuda.empty_cache()
    results = {}
    for name, folder in folders.items():
        with Engine(str(folder), device=recipe.device, reuse="off") as engine:
            model = LocalModel(engine)
            rows = run_tasks(["perplexity", RETRIEVAL], model, settings, Journal(None), 4, lambda: None)
        results[name] = dict(zip(("perplexity", "retrieval"), map(dataclasses.asdict, rows), strict=True))
    (folders["after"] / "report.json").write_text(json.dumps(results, indent=1))
    return results
