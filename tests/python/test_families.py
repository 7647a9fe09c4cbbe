"""What every family must work with, and Qwen's drafter beside PyTorch."""

import json
import random
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer

import hysparse
from hysparse import _native
from hysparse.options import EngineOptions

FAMILIES = Path(__file__).parents[1] / "data" / "families"
PROMPT = random.Random(0).choices(range(96), k=70)
ROUNDING = 0.25  # tiny random models magnify it, but a misplaced weight moves them by about one
NEWER = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "kolibri", "gemma4-moe", "mistral3"]


def logprobs(model, **options):
    with hysparse.Engine(model, device="cpu", threads=1, memory=64 << 20, **options) as engine:
        scored = engine.generate(PROMPT, max_tokens=1, prompt_logprobs=True).prompt_logprobs
    return torch.tensor([token.logprob for token in scored])


@pytest.mark.parametrize("family", [*NEWER, "gpt-oss", "gpt-oss-floats"])
def test_eight_bits_change_little(family):
    error = logprobs(FAMILIES / family, quantize="int8", quantize_activations=True) - logprobs(FAMILIES / family)
    assert 0 < error.abs().median() < ROUNDING


@pytest.mark.parametrize("family", NEWER)
def test_a_quantised_folder_is_read_back(tmp_path, family):
    formats = EngineOptions(quantize="int8").to_native(FAMILIES / family).quantize
    _native.quantize_checkpoint(str(FAMILIES / family), str(tmp_path), formats, lambda *_: None)
    assert 0 < (logprobs(tmp_path) - logprobs(FAMILIES / family)).abs().median() < ROUNDING


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_experts_are_found_in_a_multimodal_wrapper(tmp_path, quantize):
    source, wrapped = FAMILIES / "qwen3.5-moe", tmp_path / "wrapped"
    wrapped.mkdir()
    text_config = json.loads((source / "config.json").read_bytes())
    (wrapped / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text_config}))
    tensors = load_file(source / "model.safetensors")
    nested = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): each for name, each in tensors.items()
    }
    save_file(nested, wrapped / "model.safetensors")
    if quantize != "none":
        formats = EngineOptions(quantize=quantize).to_native(source).quantize
        for each, name in (source, "plain"), (wrapped, "nested"):
            _native.quantize_checkpoint(str(each), str(tmp_path / name), formats, lambda *_: None)
        source, wrapped = tmp_path / "plain", tmp_path / "nested"
    assert logprobs(wrapped).equal(logprobs(source))


def test_mxfp4_experts_stay_as_they_are():
    assert logprobs(FAMILIES / "gpt-oss", quantize_experts="int4").equal(logprobs(FAMILIES / "gpt-oss"))


@pytest.mark.parametrize("family", [*NEWER, "gpt-oss"])
def test_a_saved_context_gives_a_cold_runs_answer(tmp_path, family):
    def answer(prompt, **options):
        with hysparse.Engine(FAMILIES / family, device="cpu", threads=1, memory=64 << 20, **options) as engine:
            return engine.generate(prompt, max_tokens=3, sampling=hysparse.Sampling(temperature=0))

    answer(PROMPT[:60], cache_dir=tmp_path)
    warm, cold = answer(PROMPT, cache_dir=tmp_path), answer(PROMPT)
    assert warm.usage.cached_tokens >= 59
    assert [each.logprob for each in warm.tokens] == pytest.approx([each.logprob for each in cold.tokens], abs=1e-4)


def drafted_logits(folder, ids, first):
    """Row i guesses token first + i + 2, from the reply alone."""
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    model, stored = whole.model.language_model, load_file(folder / "model.safetensors")
    weights = {name.removeprefix("mtp."): each.float() for name, each in stored.items() if name.startswith("mtp.")}
    layer = Qwen3_5DecoderLayer(model.config, 1)
    layer.load_state_dict({name[9:]: each for name, each in weights.items() if name.startswith("layers.0.")})

    def norm(name, x):
        return torch.rms_norm(x, x.shape[-1:], 1 + weights[f"{name}.weight"], model.config.rms_norm_eps)

    states = norm("pre_fc_norm_hidden", model(input_ids=ids).last_hidden_state[:, first:-1])
    embeddings = norm("pre_fc_norm_embedding", model.embed_tokens(ids[:, first + 1 :]))
    x = torch.cat([embeddings, states], -1) @ weights["fc.weight"].T
    angles = model.rotary_emb(x, torch.arange(x.shape[1]).expand(3, 1, -1))
    mask = torch.full((1, 1, x.shape[1], x.shape[1]), -torch.inf).triu(1)
    return whole.lm_head(norm("norm", layer(x, position_embeddings=angles, attention_mask=mask)))[0]


@torch.no_grad()
def test_qwens_drafter_guesses_as_in_pytorch(drafts):
    with hysparse.Engine(FAMILIES / "qwen3.5", device="reference", speculation="always") as engine:
        ids, guesses = drafts(engine, PROMPT[:9])
    logits = drafted_logits(FAMILIES / "qwen3.5", torch.tensor([ids]), 8)
    assert guesses == {position: logits[position - 10].argmax().item() for position in guesses}
