"""The files that let a run resume after a kill. Only the first process writes them."""

import functools
import json
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from hysparse.checkpoint import read_settings
from hysparse.error import Error
from hysparse.training import processes

Entry = dict[str, Any]

_VERSION = 1


class RunFolder:
    def __init__(self, output: str, kind: str, settings: dict[str, Any]) -> None:
        """Refuses a folder in which something would be lost. `settings` are those that the result depends on."""
        self.path = Path(output).expanduser()
        self._record, self._state = self.path / f"{kind}.json", self.path / f"{kind}-state.pt"
        self._settings = json.loads(json.dumps(settings, default=str))
        record = read_settings(self._record)
        self._check(record)
        self.finished_log: list[Entry] | None = record["log"] if record.get("finished") else None

    def begin(self) -> None:
        processes.meet()
        self._write_record(False, [])

    def load_state(self) -> dict[str, Any]:
        """Empty if none was saved."""
        try:
            return torch.load(self._state, weights_only=True) if self._state.is_file() else {}
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            raise Error(f"{self._state} is damaged: remove it to start again", "checkpoint") from None

    def save_state(self, state: dict[str, Any]) -> None:
        _replace(self._state, functools.partial(torch.save, state))

    def finish(self, log: list[Entry]) -> None:
        self._write_record(True, log)
        if processes.rank() == 0:
            self._state.unlink(missing_ok=True)

    def _check(self, record: dict[str, Any]) -> None:
        folder = self.path
        if not record:
            if folder.exists() and any(path.is_file() and path.suffix != ".partial" for path in folder.iterdir()):
                raise Error(f"{folder} is not empty, and holds no run to resume")
        elif record.get("version") != _VERSION:
            raise Error(f"{self._record} is from another version of hysparse", "checkpoint")
        elif record["finished"] or self._state.exists():
            changed = [key for key, value in self._settings.items() if record["recipe"].get(key) != value]
            if changed:
                raise Error(f"{folder} holds a run with other settings ({', '.join(changed)}): choose another output")

    def _write_record(self, finished: bool, log: list[Entry]) -> None:
        record = {"version": _VERSION, "recipe": self._settings, "finished": finished, "log": log}
        _replace(self._record, lambda file: file.write(json.dumps(record, indent=1).encode()))


def _replace(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """A kill leaves the old file or the new one."""
    if processes.rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".partial").open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        path.with_suffix(".partial").replace(path)
