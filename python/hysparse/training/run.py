"""A whole run in its output folder, which lets it resume after a kill."""

import dataclasses
import functools
import json
import math
import os
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from hysparse.checkpoint import read_settings
from hysparse.error import Error
from hysparse.training import processes
from hysparse.training.recipe import Recipe
from hysparse.training.trainer import Trainer

Entry = dict[str, Any]

_RECORD, _STATE = "training.json", "training-state.pt"
_VERSION = 1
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
    folder = Path(recipe.output).expanduser()
    record: Entry = {"version": _VERSION, "recipe": _settings(recipe), "finished": False, "log": []}
    earlier = check_output(recipe)
    if earlier.get("finished"):
        return earlier["log"]
    trainer = Trainer(recipe)
    if (folder / _STATE).is_file():
        state = _load_state(folder / _STATE)
        trainer.restore(state)
        record["log"] = state["log"]
    processes.meet()
    _write_record(folder, record)

    meter = _Meter(trainer)
    while trainer.steps_done < recipe.steps:
        meter.step()
        saving = trainer.steps_done % recipe.save_every == 0 and trainer.steps_done < recipe.steps
        if saving or trainer.steps_done % recipe.log_every == 0 or trainer.steps_done == recipe.steps:
            record["log"].append(meter.read())
            if saving:
                state = trainer.state() | {"log": record["log"]}
                _replace(folder / _STATE, functools.partial(torch.save, state))
            if processes.rank() == 0:
                report(record["log"][-1])
    trainer.save(folder)
    _write_record(folder, record | {"finished": True})
    if processes.rank() == 0:
        (folder / _STATE).unlink(missing_ok=True)
    return record["log"]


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


def _settings(recipe: Recipe) -> dict[str, Any]:
    settings = {key: value for key, value in dataclasses.asdict(recipe).items() if key not in _FREE_TO_CHANGE}
    return json.loads(json.dumps(settings, default=str))


def check_output(recipe: Recipe) -> dict[str, Any]:
    """Refuses a folder in which something would be lost. Gives the record of the run that is there, if any."""
    folder = Path(recipe.output).expanduser()
    record = read_settings(folder / _RECORD)
    if not record:
        if folder.exists() and any(path.is_file() and path.suffix != ".partial" for path in folder.iterdir()):
            raise Error(f"{folder} is not empty, and holds no run to resume")
    elif record.get("version") != _VERSION:
        raise Error(f"{folder / _RECORD} is from another version of hysparse", "checkpoint")
    elif record["finished"] or (folder / _STATE).exists():
        changed = [key for key, value in _settings(recipe).items() if record["recipe"].get(key) != value]
        if changed:
            raise Error(f"{folder} holds a run with other settings ({', '.join(changed)}): choose another output")
    return record


def _load_state(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, weights_only=True)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        raise Error(f"{path} is damaged: remove it to start again", "checkpoint") from None


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    _replace(folder / _RECORD, lambda file: file.write(json.dumps(record, indent=1).encode()))


def _replace(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """A kill leaves the old file or the new one."""
    if processes.rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".partial").open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        path.with_suffix(".partial").replace(path)
