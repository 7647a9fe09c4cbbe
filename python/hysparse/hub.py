"""Downloading models from the Hugging Face Hub."""

import dataclasses
import json
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from tqdm import tqdm

from hysparse import _native
from hysparse.checkpoint import SETTINGS_FILES
from hysparse.error import Error
from hysparse.options import BUNDLED_NAME, DEFAULT_MODEL, EngineOptions
from hysparse.units import scaled

_INDEX = "model.safetensors.index.json"
WEIGHT_FILES = ["model*.safetensors", "engram_table.safetensors", _INDEX]


def fetch_config(options: EngineOptions) -> Path:
    """The model's folder in the Hub's cache, which then holds at least config.json."""
    return _fetch(options, ["config.json"])


def fetch_settings(options: EngineOptions) -> Path:
    return _fetch(options, SETTINGS_FILES)


def fetch_model(options: EngineOptions, *, to_run: bool) -> Path:
    """Refuses, before gigabytes are fetched, a model that is not supported or would not fit."""
    hub_id, patterns = options.model_name, SETTINGS_FILES + WEIGHT_FILES
    folder = fetch_config(options)
    _weight_bytes(options, folder)
    if options.random_weights:
        return fetch_settings(options)
    if _has_weights(folder):
        return _fetch(options, patterns)
    files = _snapshot(options, patterns, _bar(), dry_run=True)
    if to_run:
        _check_memory(options, folder, sum(file.file_size for file in files))
    size, free = sum(file.file_size for file in files if file.will_download), shutil.disk_usage(folder).free
    if size > free:
        raise Error(
            f"{hub_id} is a download of {scaled(size, 'B')}, and {folder.parents[2]} has {scaled(free, 'B')} free: "
            "make room there, or set HF_HOME to a folder on a larger disk",
            "checkpoint",
        )
    if size:
        print(f"Downloading {hub_id}, {scaled(size, 'B')}, to {folder.parents[2]}", file=sys.stderr, flush=True)
    return _fetch(options, patterns, _Progress(size) if size else None)


class _Progress:
    """One line that is redrawn on a terminal. A log gets a line for each tenth."""

    def __init__(self, size: int) -> None:
        self._size, self._shown, self._lock = size, 0, threading.Lock()

    def show(self, done: int) -> None:
        terminal, done = sys.stderr.isatty(), min(done, self._size)
        step = done * (1000 if terminal else 10) // self._size
        with self._lock:
            if step > self._shown:
                self._shown = step
                line = f"{done * 100 // self._size:3}% {scaled(done, 'B'):>10}"
                print(line, end="\r" if terminal and done < self._size else "\n", file=sys.stderr, flush=True)


def _bar(progress: _Progress | None = None) -> Any:
    """The Hub's client draws several bars, even when all is cached. These draw nothing, and pass its bytes on."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            self.counts_bytes = options.get("unit") == "B"

        def update(self, n: int | None = 1) -> None:
            self.n += n or 0
            if progress and self.counts_bytes:
                progress.show(self.n)

    return Bar


def _fetch(options: EngineOptions, patterns: list[str], progress: _Progress | None = None) -> Path:
    return Path(_snapshot(options, patterns, _bar(progress)))


def _snapshot(options: EngineOptions, patterns: list[str], bar: Any, dry_run: Any = False) -> Any:
    hub_id = options.model_name
    try:
        return huggingface_hub.snapshot_download(
            hub_id, revision=options.revision, allow_patterns=patterns, tqdm_class=bar, dry_run=dry_run
        )
    except Exception as error:  # its HTTP client's errors share no base with its own
        reason = str(error).strip().partition("\n")[0]
        if any(isinstance(each, GatedRepoError) for each in (error, error.__cause__)):
            raise Error(
                f"{hub_id} is gated: accept its terms at https://huggingface.co/{hub_id}, and then log in with "
                "`hf auth login`, or set HF_TOKEN",
                "checkpoint",
            ) from error
        if isinstance(error, RevisionNotFoundError):
            raise Error(f"{hub_id} has no revision {options.revision}", "checkpoint") from error
        if isinstance(error, RepositoryNotFoundError):
            reason += " If it is private, log in with `hf auth login`, or set HF_TOKEN."
        if hub_id != DEFAULT_MODEL:
            raise Error(f"{hub_id} is not a folder, and the Hub did not provide it: {reason}", "checkpoint") from error
        raise Error(
            f"the default model, {hub_id}, could not be downloaded. Connect to huggingface.co and try again, or give "
            f"--model a folder with a checkpoint; --model {BUNDLED_NAME} is a demonstration that needs no download. "
            f"The cause: {reason}",
            "checkpoint",
        ) from error


def _has_weights(folder: Path) -> bool:
    try:
        names = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):  # the engine reports a broken index
        names = {"model.safetensors"}
    return all((folder / str(name)).is_file() for name in names)


def _weight_bytes(options: EngineOptions, folder: Path) -> int:
    return _native.estimate_cost(options.to_native(folder), 1).model.weight_bytes


def _check_memory(options: EngineOptions, folder: Path, stored: int) -> None:
    # The estimate does not know that a checkpoint is stored quantised.
    needed, free = min(_weight_bytes(options, folder), stored), _native.free_memory(options.to_native(folder))
    if needed <= free:
        return
    sizes = {
        name: _weight_bytes(dataclasses.replace(options, quantize=name, quantize_experts=None), folder)
        for name in ("int8", "int4")
    }
    ways = [f"--quantize {name} ({scaled(size, 'B')})" for name, size in sizes.items() if size <= free]
    raise Error(
        f"out of memory: {options.model_name} needs {scaled(needed, 'B')} for its weights, and the device has "
        f"{scaled(free, 'B')} free, so it was not downloaded. Try {' or '.join([*ways, 'a smaller --model'])}",
        "out_of_memory",
    )
