"""Downloading models from the Hugging Face Hub."""

import atexit
import contextlib
import dataclasses
import glob
import json
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from tqdm import tqdm

from hysparse import _native, gguf
from hysparse.checkpoint import SETTINGS_FILES
from hysparse.error import Error
from hysparse.options import BUNDLED_NAME, DEFAULT_MODEL, STUDENT_FILE, EngineOptions
from hysparse.units import scaled

_INDEX = "model.safetensors.index.json"
_HEADER_SIZES = (16 << 20, 64 << 20)  # most fit in the first, and all in the second
WEIGHT_FILES = ["model*.safetensors", "engram_table.safetensors", _INDEX]


def fetch_config(options: EngineOptions) -> Path:
    """The model's folder in the Hub's cache, which then holds at least config.json, or its only GGUF's header."""
    folder = _fetch(options, ["config.json"])
    return folder if (folder / "config.json").is_file() else _fetch_other_form(options, weights=False, to_run=False)


def fetch_settings(options: EngineOptions) -> Path:
    return _fetch(options, SETTINGS_FILES)


def fetch_model(options: EngineOptions, *, to_run: bool) -> Path:
    """Refuses, before gigabytes are fetched, a model that is not supported or would not fit."""
    patterns = SETTINGS_FILES + WEIGHT_FILES
    folder = _fetch(options, ["config.json"])
    if not (folder / "config.json").is_file():
        return _fetch_other_form(options, weights=not options.random_weights, to_run=to_run)
    _weight_bytes(options, folder)
    if options.random_weights:
        return fetch_settings(options)
    if _has_weights(folder):
        return _fetch(options, patterns)
    files = _list(options, patterns)
    if not any(file.filename.endswith(".safetensors") for file in files):
        return _fetch_other_form(options, weights=True, to_run=to_run)
    if to_run:
        _check_memory(options, folder, sum(file.file_size for file in files))
    return _download(options, folder, files)


def fetch_gguf(options: EngineOptions, tag: str, *, weights: bool, to_run: bool) -> Path:
    """Fetches only the files of the model that has the tag. Its header comes first, as config.json does."""
    folder = _fetch(options, ["config.json"])
    cached = gguf.models_among(file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf"))
    found = gguf.matching(cached, tag) if tag else []
    if len(found) == 1 and gguf.is_complete(cached[found[0]]):
        return folder / cached[found[0]][0]
    listed = {file.filename: file for file in _list(options, ["*.gguf"])}
    files = [listed[name] for name in gguf.choose(options.model_name, gguf.models_among(listed), tag)]
    if any(file.will_download for file in files):
        header = _fetch_header(options, files)
        if not weights:
            return header
        if to_run:
            _check_memory(options, header, sys.maxsize)
    return _download(options, folder, files) / str(files[0].filename)


def _fetch_other_form(options: EngineOptions, *, weights: bool, to_run: bool) -> Path:
    """Of a repository with no checkpoint in safetensors."""
    names = [file.filename for file in _list(options, ["*.gguf", "*.bin", "adapter_config.json", STUDENT_FILE])]
    if gguf.models_among(names):
        return fetch_gguf(options, "", weights=weights, to_run=to_run)
    if "adapter_config.json" in names:
        problem = "is a LoRA adapter, not a model. Download it, and give it as --lora and its base as --model"
    elif STUDENT_FILE in names:
        problem = "is a student. Download it, and give its folder as --model"
    elif any(name.endswith(".bin") for name in names):
        problem = "has its weights only as PyTorch pickles (.bin), which is not supported. Take a GGUF of it"
    else:
        problem = "has neither a GGUF, nor config.json and model.safetensors"
    raise Error(f"{options.model_name} {problem}", "checkpoint")


def _fetch_header(options: EngineOptions, files: list[Any]) -> Path:
    """The files' beginnings, in sparse files of their whole sizes that last as long as the process."""
    folder = Path(tempfile.mkdtemp(prefix="hysparse-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    paths = [folder / Path(file.filename).name for file in files]
    for size in _HEADER_SIZES:
        for file, path in zip(files, paths, strict=True):
            with path.open("wb") as target:
                _copy_beginning(options, file, size, target)
                target.truncate(file.file_size)
        try:
            _weight_bytes(options, paths[0])
            break
        except Error as error:
            if size == _HEADER_SIZES[-1] or size >= max(file.file_size for file in files):
                raise Error(str(error).replace(f"{folder}/", f"{options.model_name}:"), "checkpoint") from None
    return paths[0]


def _copy_beginning(options: EngineOptions, file: Any, size: int, target: BinaryIO) -> None:
    url = huggingface_hub.hf_hub_url(options.model_name, file.filename, revision=file.commit_hash)
    headers = build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
    with _explaining(options), huggingface_hub.get_session().stream("GET", url, headers=headers) as response:
        huggingface_hub.hf_raise_for_status(response)
        for chunk in response.iter_bytes():
            target.write(chunk)
            if target.tell() >= size:
                break


def _download(options: EngineOptions, folder: Path, files: list[Any]) -> Path:
    hub_id = options.model_name
    size, free = sum(file.file_size for file in files if file.will_download), shutil.disk_usage(folder.parents[2]).free
    if size > free:
        raise Error(
            f"{hub_id} is a download of {scaled(size, 'B')}, and {folder.parents[2]} has {scaled(free, 'B')} free: "
            "make room there, or set HF_HOME to a folder on a larger disk",
            "checkpoint",
        )
    if size:
        print(f"Downloading {hub_id}, {scaled(size, 'B')}, to {folder.parents[2]}", file=sys.stderr, flush=True)
    return _fetch(options, [glob.escape(file.filename) for file in files], _Progress(size) if size else None)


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


def _list(options: EngineOptions, patterns: list[str]) -> list[Any]:
    return list(_snapshot(options, patterns, _bar(), dry_run=True))


def _snapshot(options: EngineOptions, patterns: list[str], bar: Any, dry_run: Any = False) -> Any:
    with _explaining(options):
        return huggingface_hub.snapshot_download(
            options.model_name, revision=options.revision, allow_patterns=patterns, tqdm_class=bar, dry_run=dry_run
        )


@contextlib.contextmanager
def _explaining(options: EngineOptions) -> Iterator[None]:
    hub_id = options.model_name
    try:
        yield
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
