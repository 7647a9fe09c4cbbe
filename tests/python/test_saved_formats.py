"""What earlier releases wrote still opens. Add a folder for each new version, and change none."""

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


def test_version_1_of_the_mixture_opens(checkout):
    def logprobs(model):
        with hysparse.Engine(checkout / "tests/data" / model, device="cpu") as engine:
            output = engine.generate(list(range(40)), max_tokens=1, prompt_logprobs=True)
            return [token.logprob for token in output.prompt_logprobs]

    assert logprobs("mixtures/version-1") == pytest.approx(logprobs("families/llama"), abs=0.5)


def test_a_later_mixture_is_refused(checkout, tmp_path):
    config = shutil.copytree(checkout / "tests/data/mixtures/version-1", tmp_path / "model") / "config.json"
    config.write_text(config.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(hysparse.Error, match="needs a newer hysparse"):
        hysparse.Engine(config.parent)
