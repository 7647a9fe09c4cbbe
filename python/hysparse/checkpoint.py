"""Finding a model's files, here or on the Hugging Face Hub."""

import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import Any

from hysparse import gguf
from hysparse.error import Error
from hysparse.options import BUNDLED_MODEL, BUNDLED_STUDENT, STUDENT_FILE, EngineOptions, local_model

SETTINGS_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
BUNDLED_LIMITS = {
    BUNDLED_MODEL: f"{BUNDLED_MODEL.name} is a demonstration that can only look facts up. It knows one form of "
    'sentence, "The port for billing is 48213.", asked for as "What is the port for billing?", with the nouns code, '
    "password, port, key, token, id, owner and version. It reads ASCII only, often cuts a value at a dot, and says "
    '"not found" to all else.',
    BUNDLED_STUDENT: f"{BUNDLED_STUDENT.name} has 8% more perplexity than its teacher. It looks far facts up, "
    "but can miscopy far text, invent details about it or choose the wrong tool, and mostly loses chains of facts.",
}


def locate(options: EngineOptions, *, weights: bool = True, to_run: bool = False) -> Path:
    """What the engine should open: a folder, a GGUF, a config.json or a preset's name. A Hub id is downloaded.

    A model that is `to_run` here is not downloaded unless it fits the device. Without `weights`, a GGUF from the
    Hub may have only its header. For a student, this is its teacher.
    """
    if options.names_student:
        options = _with_teacher(options)
    name, tag = _split_tag(options.model_name)
    path = local_model(name)
    if path.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or name.endswith(".gguf"):
        if options.revision:
            raise Error(f"--revision is for a Hub id, and {options.model_name} is none")
        return _choose_gguf(path, tag) if path.is_dir() else path
    from hysparse import hub  # slow to import

    options = dataclasses.replace(options, model=name)
    if tag:
        return hub.fetch_gguf(options, tag, weights=weights and not options.random_weights, to_run=to_run)
    return hub.fetch_model(options, to_run=to_run) if weights else hub.fetch_config(options)


def locate_whole(options: EngineOptions) -> Path:
    """For the commands that read a model's tensors themselves, and would take a student for its teacher."""
    if options.names_student:
        raise Error(f"{options.model_name} is a student, which holds only its changes: give its teacher")
    return locate(options)


def locate_tokenizer(model: str) -> Path:
    """A model's folder or GGUF. Of a Hub id, the weights are not downloaded."""
    options = EngineOptions(model=model)
    options = _with_teacher(options) if options.names_student else options
    if local_model(options.model_name).exists() or _split_tag(options.model_name)[1]:
        return locate(options, weights=False)
    from hysparse import hub

    return hub.fetch_settings(options)


def state_limits(options: EngineOptions) -> None:
    """Of a bundled model, whose wrong answers would else look like the engine's."""
    folder = options.student_folder or local_model(options.model_name)
    for bundled, limits in BUNDLED_LIMITS.items():
        if folder.resolve() == bundled.resolve():
            logging.getLogger(__name__).warning(limits)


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


def _with_teacher(options: EngineOptions) -> EngineOptions:
    folder = local_model(options.model_name)
    settings = read_settings(folder / STUDENT_FILE)
    teacher, revision = settings.get("teacher"), settings.get("revision")
    if options.student or options.revision:
        raise Error(f"{folder} is a student and names its teacher, so it takes neither --student nor --revision")
    if not isinstance(teacher, str) or not teacher or not isinstance(revision, str | None):
        raise Error(f"{folder / STUDENT_FILE} names no teacher", "checkpoint")
    if not revision and not Path(teacher).exists():
        problem = f"the teacher of {folder} is no longer in {teacher}: give it as --model, with --student {folder}"
        raise Error(problem, "checkpoint")
    return dataclasses.replace(options, model=teacher, revision=revision, student=folder)


def _split_tag(model: str) -> tuple[str, str]:
    """ID:Q4_K_M. Other programs put the Hub's address before it."""
    if local_model(model).exists():
        return model, ""
    name, _, tag = re.sub(r"^(hf\.co|huggingface\.co)/", "", model).partition(":")
    return name, tag


def _choose_gguf(folder: Path, tag: str) -> Path:
    """A folder that holds no checkpoint stands for its GGUF."""
    if not tag and any(folder.glob("*.safetensors")):
        return folder
    files = [*folder.glob("*.gguf"), *(folder.glob("*/*.gguf") if tag else [])]
    models = gguf.models_among(str(file.relative_to(folder)) for file in files)
    return folder / gguf.choose(str(folder), models, tag)[0] if models or tag else folder
