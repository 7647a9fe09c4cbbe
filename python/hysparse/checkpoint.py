"""Finding a model's files, here or on the Hugging Face Hub."""

import json
import re
from pathlib import Path
from typing import Any

from hysparse import _native
from hysparse.error import Error
from hysparse.options import DEFAULT_MODEL, EngineOptions

SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
WEIGHT_FILES = ["model*.safetensors", "engram_table.safetensors", "model.safetensors.index.json"]


def locate(options: EngineOptions, *, weights: bool = True) -> Path:
    """What the engine should open: a folder, a config.json or a preset's name. A Hub id is downloaded."""
    if options.model is None:
        return DEFAULT_MODEL
    path = Path(options.model).expanduser()
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", options.model):
        return path
    folder = _download(options.model)
    if not weights:
        return folder
    _native.estimate_cost(options.to_native(folder), 1)  # refuses an unsupported model before gigabytes are fetched
    return _download(options.model, SETTINGS_FILES + ([] if options.random_weights else WEIGHT_FILES))


def locate_tokenizer(model: str) -> Path:
    """A model's folder. Of a Hub id, the weights are not downloaded."""
    path = Path(model).expanduser()
    return path if path.exists() else _download(model, SETTINGS_FILES)


def read_settings(path: Path) -> dict[str, Any]:
    """One of a checkpoint's optional JSON files."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise Error(f"{path} is not valid JSON: {error}", "checkpoint") from None
    if not isinstance(settings, dict):
        raise Error(f"{path} does not hold a JSON object", "checkpoint")
    return settings


def _download(hub_id: str, patterns: list[str] | None = None) -> Path:
    """The model's folder in the Hub's cache, with config.json or with the files that match."""
    from huggingface_hub import hf_hub_download, snapshot_download  # slow to import

    try:
        if patterns is None:
            return Path(hf_hub_download(hub_id, "config.json")).parent
        return Path(snapshot_download(hub_id, allow_patterns=patterns))
    except Exception as error:  # its HTTP client's errors share no base with its own
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"{hub_id} is not a folder, and the Hub did not provide it: {reason}", "checkpoint") from error
