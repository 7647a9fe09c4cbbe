"""Checkpoints as fine-tuning leaves them."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from hysparse import Engine, Error, _native
from hysparse.options import EngineOptions

PROMPT = list(range(3, 43))


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def scores(folder, **options):
    with Engine(folder, device="cpu", **options) as engine:
        return [token.logprob for token in engine.generate(PROMPT, max_tokens=1, prompt_logprobs=True).prompt_logprobs]


@pytest.fixture
def llama(checkout, tmp_path):
    return shutil.copytree(checkout / "tests/data/families/llama", tmp_path / "model")


def test_a_stored_head_is_used_though_the_config_says_tied(llama, tmp_path):
    quantized = scores(llama, quantize="int8")
    edit(llama / "config.json", tie_word_embeddings=True)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
        rows = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    assert scores(llama) == pytest.approx([rows[row, token].item() for row, token in enumerate(PROMPT[1:])], abs=1e-3)
    formats = EngineOptions(quantize="int8").to_native(llama).quantize
    _native.quantize_checkpoint(str(llama), str(tmp_path / "int8"), formats, lambda *_: None)
    assert scores(tmp_path / "int8") == pytest.approx(quantized, abs=0.1)


def test_attention_that_is_not_causal_is_refused(llama):
    edit(llama / "config.json", is_causal=False)
    with pytest.raises(Error, match="is_causal"):
        Engine(llama)


def test_an_end_token_that_only_the_template_names_ends_the_reply(model_copy):
    edit(model_copy / "config.json", eos_token_id=0)
    edit(model_copy / "generation_config.json", eos_token_id=0, do_sample=True, top_k=-1, temperature=0.01)
    edit(model_copy / "tokenizer_config.json", eos_token="<|user|>")
    with Engine(model_copy, device="cpu") as engine:
        reply = engine.generate([{"role": "user", "content": "The key for a is 7.\nWhat is the key for a?"}])
    assert (reply.text, reply.finish_reason) == ("The key for a is 7.", "stop")
