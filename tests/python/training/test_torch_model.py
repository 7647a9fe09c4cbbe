"""The Transformers classes, against the f64 cases and the engine."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hysparse
from hysparse.options import BUNDLED_MODEL
from hysparse.training import HySparseConfig, HySparseForCausalLM
from hysparse.training.feed_forward import Experts

CASES = Path(__file__).parents[2] / "data" / "cases"
every_case = pytest.mark.parametrize("name", sorted(path.name for path in CASES.iterdir()))


def load(name, dtype=torch.float32, **changes):
    return AutoModelForCausalLM.from_pretrained(CASES / name, dtype=dtype, **changes)


def logprobs(model, ids):
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()


@every_case
def test_agrees_with_the_cases(name):
    model = load(name)
    for expected in sorted(
        json.loads((CASES / name / "expected.json").read_text()), key=lambda each: len(each["prompt"])
    ):
        prompt = expected["prompt"]
        assert logprobs(model, prompt) == pytest.approx(expected["prompt_logprobs"], abs=1e-4)
    assert model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, -6:].tolist() == expected["tokens"]


@every_case
def test_keeping_the_last_rows_changes_no_gradient(name):
    torch.manual_seed(0)
    model = load(name, torch.float64, mtp_boundary=3, mtp_intermediate_size=16)
    ids = torch.randint(90, (2, 90))
    labels = ids.where(torch.arange(90) > 85, -100)
    results = []
    for kept in (0, 6):
        output = model(ids, labels=labels, logits_to_keep=kept)
        results.append(torch.autograd.grad(output.loss + output.mtp_loss, list(model.parameters())))
    torch.testing.assert_close(*results)


def test_upper_layers_compute_only_the_tail():
    model, rows = load("hysparse2"), []
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    model(torch.zeros(1, 100, dtype=torch.long), logits_to_keep=1)
    assert rows == [100, 100, 31, 16, 1, 1, 1, 1, 1]


def test_the_engine_reads_what_is_saved(tmp_path):
    torch.manual_seed(0)
    config = HySparseConfig(hidden_size=32, kv_bridge={3: 1}, sliding_window=8, sparse_top_k=8, initializer_range=0.2)
    model, ids = HySparseForCausalLM(config), torch.randint(256, (60,)).tolist()
    model.save_pretrained(tmp_path)
    with hysparse.Engine(model=str(tmp_path), device="reference") as engine:
        scored = engine.generate(ids, max_tokens=1, prompt_logprobs=True).prompt_logprobs
    assert [token.logprob for token in scored] == pytest.approx(logprobs(model, ids), abs=1e-4)


def test_the_bundled_model_answers():
    model = AutoModelForCausalLM.from_pretrained(BUNDLED_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(BUNDLED_MODEL)
    text = "Some notes. The port for billing is 48213. More notes.\n\nWhat is the port for billing?"
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
    assert "48213" in tokenizer.decode(answer)


def test_a_key_bias_stands_for_copies_of_a_token():
    config = HySparseConfig(hidden_size=32, layer_types=["full_attention"], initializer_range=0.2)
    model = HySparseForCausalLM(config)
    biased = model(torch.tensor([[1, 2, 3]]), key_bias=torch.tensor([[1.0, 3.0, 1.0]]).log()).logits
    torch.testing.assert_close(biased[:, -1], model(torch.tensor([[1, 2, 2, 2, 3]])).logits[:, -1])


def test_sorted_experts_equal_all_experts_weighted(monkeypatch):
    model, ids, results = load("odd-forced"), torch.arange(40)[None], []
    for limit in (0, 100):
        monkeypatch.setattr(Experts, "_WORTH_SORTING", limit)
        results.append(torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters())))
    torch.testing.assert_close(*results)


def test_recomputing_layers_changes_no_gradient():
    model, ids = load("hysparse2").train(), torch.arange(60)[None]
    plain = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters())), plain)


def test_padding_on_the_left_is_refused():
    with pytest.raises(hysparse.Error, match="padding on the right"):
        load("hysparse2")(torch.tensor([[1, 2]]), attention_mask=torch.tensor([[0, 1]]))
