"""Hub ids, against a stand-in for the Hub's client."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest

from hysparse import Engine, Error


@pytest.fixture
def downloads(model_copy, tmp_path, monkeypatch):
    """Publishes `model_copy` as owner/model. Returns the folder that downloads go to."""
    folder = tmp_path / "downloads"
    folder.mkdir()

    def snapshot_download(hub_id, allow_patterns):
        if hub_id != "owner/model":
            raise OSError("404 Not Found\nand more lines")
        for file in model_copy.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, folder)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda hub_id, name: snapshot_download(hub_id, [name]) / name
    )
    return folder


def names(folder):
    return {file.name for file in folder.iterdir()}


def test_only_the_files_needed_are_downloaded(model_copy, downloads):
    needed = names(model_copy)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py"):
        (model_copy / name).touch()
    with Engine("owner/model", device="cpu") as engine:
        question = "The key for a is 7.\nWhat is the key for a?"
        assert engine.generate([{"role": "user", "content": question}], max_tokens=3).text == "The"
    assert names(downloads) == needed


def test_an_unsupported_family_is_refused_before_its_weights_come(model_copy, downloads):
    (model_copy / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(Error, match="mamba"):
        Engine("owner/model")
    assert names(downloads) == {"config.json"}


def test_an_unknown_id_is_named(downloads):
    with pytest.raises(Error, match=r"owner/typo .* 404 Not Found$"):
        Engine("owner/typo")
