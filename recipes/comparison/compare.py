"""Train every variant on the same batches, and print the tables of README.md.

python recipes/comparison/compare.py --seeds 0,1 [--only cycles] [stages.0.steps=100 ...]
"""

import contextlib
import dataclasses
import json
from pathlib import Path
from types import ModuleType
from typing import Annotated, Literal

import cycles
import numpy as np
import tasks
import torch
import typer
import yaml
from rows import joined

from hysparse.training.recipe import Recipe, read_recipe
from hysparse.training.trainer import Trainer

Scores = dict[str, dict[str, float]]  # by variant and column, in percent

HERE = Path(__file__).parent
EXPERIMENTS = {"records": ("recipe.yaml", tasks), "cycles": ("cycles.yaml", cycles)}
TEST_SEED = 1 << 40  # no training batch has it


def make_trainers(recipe: Recipe, variants: dict[str, dict]) -> dict[str, Trainer]:
    return {name: Trainer(dataclasses.replace(recipe, model=recipe.model | model)) for name, model in variants.items()}


def side_by_side(trainers: list[Trainer], steps: int) -> None:
    """One of these models is too small to fill a GPU, so each has a stream of its own."""
    on_gpu = trainers[0].device.type == "cuda"
    lanes = [torch.cuda.Stream(priority=-1) if on_gpu else contextlib.nullcontext() for _ in trainers]
    torch.get_device_module(trainers[0].device).synchronize()
    for _ in range(steps):
        for trainer, lane in zip(trainers, lanes, strict=True):
            with lane:
                trainer.step()
    torch.get_device_module(trainers[0].device).synchronize()


@torch.no_grad()
def score(trainer: Trainer, experiment: ModuleType, rows: int) -> dict[str, float]:
    scores = {}
    for column, (task, places, stretch) in experiment.COLUMNS.items():
        count = experiment.records_in(stretch * trainer.recipe.stages[-1].length)
        records, questions, answers = task(np.random.default_rng(TEST_SEED), rows // stretch or 1, count)
        ids = torch.from_numpy(joined(records, questions)).to(trainer.device)
        with torch.autocast(trainer.device.type, torch.bfloat16, enabled=ids.is_cuda):
            logits = trainer.model(ids, logits_to_keep=questions[0].size).logits
        right = logits.argmax(-1).cpu().numpy().reshape(answers.shape) == answers
        scores[column] = round(100 * float(right[..., places].all(-1).mean()), 2)
    return scores


def table(runs: list[Scores]) -> str:
    """A cell lists the seeds' scores. They tend to the extremes, so a mean would mislead."""
    columns = next(iter(runs[0].values()))
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    for name in runs[0]:
        lines.append([name, *(" / ".join(f"{run[name][column]:.1f}" for run in runs) for column in columns)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def compare(
    overrides: Annotated[list[str] | None, typer.Argument(help="Changes to the recipes, as key=value.")] = None,
    seeds: str = "0,1",
    rows: Annotated[int, typer.Option(min=1, help="Test rows for each task.")] = 128,
    only: Annotated[Literal["records", "cycles"] | None, typer.Option(help="Run one experiment.")] = None,
) -> None:
    """For each experiment, print each seed's scores as a line of JSON, and then the table."""
    variants = yaml.safe_load((HERE / "variants.yaml").read_bytes())
    for file, experiment in [EXPERIMENTS[only]] if only else EXPERIMENTS.values():
        runs = []
        for seed in seeds.split(","):
            recipe = read_recipe(HERE / file, [*(overrides or []), f"seed={seed}"])
            trainers = make_trainers(recipe, variants[file])
            side_by_side(list(trainers.values()), recipe.steps)
            runs.append({name: score(trainer, experiment, rows) for name, trainer in trainers.items()})
            print(json.dumps({"seed": recipe.seed, "scores": runs[-1]}), flush=True)
        print(table(runs))


if __name__ == "__main__":
    typer.run(compare)
