"""Cache directories that earlier releases wrote still open. Add a folder for each new version, and change none."""

import shutil

import pytest

import hysparse


def test_version_1_is_reused(checkout, tmp_path):
    saved = shutil.copytree(checkout / "tests/data/saved-contexts/version-1", tmp_path / "saved")
    outputs = []
    for options in ({"cache_dir": str(saved)}, {}):
        with hysparse.Engine(checkout / "tests/data/cases/hysparse2", device="cpu", dtype="f32", **options) as engine:
            outputs.append(engine.generate(list(range(12)), max_tokens=4))
    warm, cold = outputs
    assert (warm.usage.cached_tokens, cold.usage.cached_tokens) == (12, 0)
    assert [token.logprob for token in warm.tokens] == pytest.approx([token.logprob for token in cold.tokens], abs=1e-4)
