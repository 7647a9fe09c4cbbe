"""Adapters, against PEFT."""

import json
import random
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import hysparse

DATA = Path(__file__).parents[1] / "data"
PROMPT = random.Random(0).choices(range(96), k=70)
EVERYWHERE = {"target_modules": "all-linear"}


def logprobs(model, **options):
    with hysparse.Engine(model, device="cpu", threads=1, memory=64 << 20, **options) as engine:
        return [each.logprob for each in engine.generate(PROMPT, max_tokens=1, prompt_logprobs=True).prompt_logprobs]


@torch.no_grad()
def adapt(family, folder, seed=0, **settings):
    """Saves a random adapter, and returns what PEFT computes with it."""
    torch.manual_seed(seed)
    reader = transformers.AutoModelForImageTextToText if family == "qwen3.5" else transformers.AutoModelForCausalLM
    base = reader.from_pretrained(DATA / "families" / family, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)).eval()
    for tensor in filter(lambda tensor: tensor.requires_grad, model.parameters()):
        tensor.add_(torch.randn_like(tensor) * 0.05)
    model.save_pretrained(folder)
    rows = model(input_ids=torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    return [rows[row, token].item() for row, token in enumerate(PROMPT[1:])]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", EVERYWHERE | {"use_rslora": True, "rank_pattern": {"up_proj": 9}, "alpha_pattern": {"1.mlp.*": 2}}),
        ("llama", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True, "modules_to_save": ["norm", "lm_head"]}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head", "down_proj"]}),
        ("qwen3.5", EVERYWHERE),
        ("qwen3.5", EVERYWHERE | {"use_dora": True}),
        ("qwen3-next", {"target_modules": r".*(in_proj_qkvz|in_proj_ba|q_proj)"}),
        ("gemma4", EVERYWHERE),
    ],
)
def test_it_gives_what_peft_gives(tmp_path, family, settings):
    expected = adapt(family, tmp_path, **settings)
    assert logprobs(DATA / "families" / family, lora=tmp_path) == pytest.approx(expected, abs=1e-3)
    assert logprobs(DATA / "families" / family) != pytest.approx(expected, abs=1e-2)


def test_it_applies_to_a_gguf_of_its_base(tmp_path):
    expected = adapt("gemma4", tmp_path, **EVERYWHERE)
    assert logprobs(DATA / "gguf" / "gemma4.gguf", lora=tmp_path) == pytest.approx(expected, abs=1e-3)


def test_quantised_weights_stay_quantised(tmp_path):
    expected = adapt("llama", tmp_path, **EVERYWHERE)
    options = {"model": DATA / "families" / "llama", "quantize": "int8"}
    assert logprobs(**options, lora=tmp_path) == pytest.approx(expected, abs=0.25)
    with hysparse.Engine(**options) as plain, hysparse.Engine(**options, lora=tmp_path) as adapted:
        added = adapted.info.weight_bytes - plain.info.weight_bytes
    assert added == pytest.approx((tmp_path / "adapter_model.safetensors").stat().st_size, rel=0.2)


def test_saved_contexts_belong_to_one_adapter(tmp_path):
    for seed in (0, 1):
        adapt("llama", tmp_path / str(seed), seed, **EVERYWHERE)

    def cached(lora):
        model = DATA / "families" / "llama"
        with hysparse.Engine(model, device="cpu", memory=1 << 24, lora=lora, cache_dir=tmp_path / "cache") as engine:
            return engine.generate(PROMPT * 5, max_tokens=1).usage.cached_tokens > 0

    adapters = [None, tmp_path / "0", tmp_path / "1", shutil.copytree(tmp_path / "0", tmp_path / "copy"), None]
    assert [*map(cached, adapters)] == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3", {}, "has the shape"),
        ("qwen3.5-moe", {}, "has the shape|fits no part"),
        ("llama", {"peft_type": "IA3"}, "IA3"),
        ("llama", {"init_lora_weights": "pissa"}, "changed base weights"),
        ("llama", {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
    ],
)
def test_what_cannot_be_applied_is_refused(tmp_path, family, changes, cause):
    adapt("llama", tmp_path, **EVERYWHERE)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    with pytest.raises(hysparse.Error, match=cause):
        logprobs(DATA / "families" / family, lora=tmp_path)


def test_an_adapter_is_not_a_model(tmp_path, refusal):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "Give it as --lora" in refusal("run", "hello", "--model", tmp_path)
    assert "is not a PEFT adapter" in refusal("run", "hello", "--lora", tmp_path / "typo")
