"""Transformers reads what `hysparse quantize` writes."""

import json

import pytest
import torch
import transformers

import hysparse
from hysparse import _native
from hysparse.options import EngineOptions

PROMPT = list(range(40))


@pytest.mark.parametrize(
    ("family", "dense", "experts"),
    [
        ("llama", "fp8", None),
        ("llama", "int8", None),
        ("llama", "int4:32", None),
        ("qwen3", "int4:128", None),
        ("gemma3-multimodal", "int8", None),
        ("qwen3.5", "int8", None),
        ("qwen3-next", "int8", "fp8"),
        ("gemma4-large", "fp8", None),
        ("mimo-resaved", "int4:128", "int4"),
        ("mimo-resaved", "fp8:128", "int4"),
        ("mimo-resaved", "none", "fp8"),
    ],
)
def test_transformers_computes_the_same(checkout, tmp_path, family, dense, experts):
    source = checkout / "tests" / "data" / "families" / family
    dense, _, group = dense.partition(":")
    formats = (
        EngineOptions(quantize=dense, quantize_experts=experts, group_size=int(group or 0)).to_native(source).quantize
    )
    _native.quantize_checkpoint(str(source), str(tmp_path), formats, lambda *_: None)
    assert "quantization_config" in json.loads((tmp_path / "config.json").read_text())

    reader = transformers.AutoModelForImageTextToText if family == "qwen3.5" else transformers.AutoModelForCausalLM
    model = reader.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        rows = model(input_ids=torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    with hysparse.Engine(tmp_path, device="reference") as engine:
        ours = engine.generate(PROMPT, max_tokens=1, prompt_logprobs=True).prompt_logprobs
    theirs = [rows[row, token].item() for row, token in enumerate(PROMPT[1:])]
    # Transformers rounds packed experts to bf16 as it unpacks them.
    tolerance = 0.03 if experts == "int4" else 1e-3
    assert [token.logprob for token in ours] == pytest.approx(theirs, abs=tolerance)
