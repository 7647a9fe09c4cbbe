"""GGUF files: telling them from other paths, their settings, and choosing among those of a repository."""

import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from hysparse import _native
from hysparse.error import Error

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
_TYPE = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|(?:MX|NV)FP4(?:_MOE)?|B?FP?(?:16|32))(?![A-Z0-9])")
_NOT_A_MODEL = re.compile(r"mmproj|^imatrix|^mtp-", re.IGNORECASE)
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["penalty_repeat"] = "repetition_penalty"


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(4) == b"GGUF"


def read_settings(path: Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(_native.gguf_settings(str(path)))
    return settings


def generation_config(settings: dict[str, Any]) -> dict[str, Any]:
    """The sampling that the file recommends, as generation_config.json has it."""
    found = {ours: settings.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    numbers = {name: round(value, 6) for name, value in found.items() if isinstance(value, int | float)}
    return numbers | {"do_sample": bool(numbers.keys() - {"repetition_penalty"})}


def models_among(names: Iterable[str]) -> dict[str, list[str]]:
    """The files of each model, by its name without the parts' numbers."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and not _NOT_A_MODEL.search(PurePosixPath(name).name):
            models.setdefault(_PART.sub("", name), []).append(name)
    # Some repositories have a model both whole and split.
    return {name: [name] if name in files else files for name, files in models.items()}


def is_complete(files: list[str]) -> bool:
    part = _PART.search(files[0])
    return len(files) == (int(part[1]) if part else 1)


def type_in(name: str) -> str:
    """Such as Q4_K_M."""
    found = _TYPE.findall(PurePosixPath(name).stem.upper()) or _TYPE.findall(name.upper())
    return found[-1] if found else ""


def matching(models: Iterable[str], tag: str) -> list[str]:
    """A tag is a type or a file's name."""
    file = _PART.sub("", tag)
    return [name for name in models if type_in(name) == tag.upper() or file in (name, PurePosixPath(name).name)]


def choose(place: str, models: dict[str, list[str]], tag: str) -> list[str]:
    """The files of the one model that has the tag, or of the only model."""
    found = matching(models, tag) or matching(models, f"UD-{tag}") if tag else list(models)
    if len(found) == 1:
        return models[found[0]]
    if not models:
        raise Error(f"{place} has no GGUF model", "checkpoint")
    types = [type_in(name) for name in models]
    choices = [kind if kind and types.count(kind) == 1 else name for name, kind in zip(models, types, strict=True)]
    problem = "has several GGUF models" if not tag else f"has several {tag} models" if found else f"has no {tag} model"
    raise Error(f"{place} {problem}. Give --model {place}:CHOICE, with one of {', '.join(choices)}", "checkpoint")
