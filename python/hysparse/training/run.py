"""A whole run in its output folder, which lets it resume after a kill."""

import dataclasses
import math
import time
from collections.abc import Callable

import torch

from hysparse.error import Error
from hysparse.training import processes
from hysparse.training.recipe import Recipe
from hysparse.training.run_folder import Entry, RunFolder
from hysparse.training.trainer import Trainer

_FREE_TO_CHANGE = (
    "output",
    "encoding",
    "device",
    "recompute",
    "cuda_graph",
    "compile",
    "workers",
    "log_every",
    "save_every",
    "save_dtype",
)


def train(recipe: Recipe, report: Callable[[Entry], None] = lambda entry: None) -> list[Entry]:
    """Starts the run or takes it up again, and gives its log. The first process also reports each new entry."""
    settings = {key: value for key, value in dataclasses.asdict(recipe).items() if key not in _FREE_TO_CHANGE}
    folder = RunFolder(recipe.output, "training", settings)
    if folder.finished_log is not None:
        return folder.finished_log
    trainer, log = Trainer(recipe), list[Entry]()
    if state := folder.load_state():
        trainer.restore(state)
        log = state["log"]
    folder.begin()

    meter = _Meter(trainer)
    while trainer.steps_done < recipe.steps:
        meter.step()
        saving = trainer.steps_done % recipe.save_every == 0 and trainer.steps_done < recipe.steps
        if saving or trainer.steps_done % recipe.log_every == 0 or trainer.steps_done == recipe.steps:
            log.append(meter.read())
            if saving:
                folder.save_state(trainer.state() | {"log": log})
            if processes.rank() == 0:
                report(log[-1])
    trainer.save(folder.path)
    folder.finish(log)
    return log


class _Meter:
    """Averages the steps since it was last read."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._losses: list[torch.Tensor] = []
        self._tokens, self._since = 0, time.perf_counter()

    def step(self) -> None:
        stage, _ = self._trainer.recipe.stage_at(self._trainer.steps_done)
        self._losses.append(self._trainer.step())
        self._tokens += stage.batch * stage.length

    def read(self) -> Entry:
        loss, mtp_loss = processes.mean(torch.stack(self._losses).mean(0)).tolist()
        step, now = self._trainer.steps_done, time.perf_counter()
        if not math.isfinite(loss + mtp_loss):
            raise Error(f"the loss is no longer finite at step {step}: try lower learning rates")
        entry = {"step": step, "loss": loss, "tokens_per_second": round(self._tokens / (now - self._since))}
        self._losses, self._tokens, self._since = [], 0, now
        return entry | ({"mtp_loss": mtp_loss} if mtp_loss else {})
