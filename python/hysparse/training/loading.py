"""Making or loading the models of a run, with one-line errors."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoModelForCausalLM, PreTrainedModel

from hysparse.checkpoint import locate_whole, read_settings
from hysparse.error import Error
from hysparse.options import BUNDLED_MODEL, EngineOptions
from hysparse.training.config import HySparseConfig
from hysparse.training.model import HySparseForCausalLM


def find_checkpoint(name: str, revision: str | None = None) -> Path:
    """A folder, a Hub id, or nothing for the bundled model."""
    folder = locate_whole(EngineOptions(model=name, revision=revision)) if name else BUNDLED_MODEL
    if not folder.is_dir():
        raise Error(f"{folder} is not a folder", "checkpoint")
    return folder


def make_config(base: dict[str, Any], changes: dict[str, Any]) -> HySparseConfig:
    for key in changes.keys() - {each.name for each in dataclasses.fields(HySparseConfig)}:
        raise Error(f"model.{key} is not a key of the model's config")
    try:
        return HySparseConfig(**base | changes)
    except StrictDataclassError as error:
        raise Error(f"the model's config is wrong: {error.__cause__}") from None


def load_weights(
    folder: Path, dtype: torch.dtype = torch.float32, *, may_grow: bool = False, **options: Any
) -> PreTrainedModel:
    """Transformers would fill a missing tensor with random numbers, which is right only if the model `may_grow`."""
    options |= {"use_safetensors": True, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, found = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=False, **options)
    except Exception as error:  # the errors of Transformers and of safetensors share no base
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"cannot load {folder}: {reason}", "checkpoint") from error
    for name, stored, wanted in sorted(found["mismatched_keys"]):
        raise Error(f"{name} in {folder} is {list(stored)}, but the config needs {list(wanted)}", "checkpoint")
    if found["missing_keys"] and not may_grow:
        raise Error(f"{folder} lacks the tensor {min(found['missing_keys'])}", "checkpoint")
    return model


def load_student(folder: Path, changes: dict[str, Any]) -> HySparseForCausalLM:
    """Tensors that the changes to the config add, such as a multi-token-prediction layer's, start at random."""
    settings = read_settings(folder / "config.json")
    if settings.get("model_type") != HySparseConfig.model_type or "quantization_config" in settings:
        raise Error(f"{folder} is not an unquantised HySparse checkpoint", "checkpoint")
    return load_weights(folder, may_grow=bool(changes), config=make_config(settings, changes))
