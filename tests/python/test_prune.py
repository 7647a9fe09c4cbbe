"""`hysparse prune`, against Transformers and a Wanda written with PyTorch."""

import json

import pytest
import torch
import transformers

import hysparse
from hysparse import _native
from hysparse.options import BUNDLED_MODEL, EngineOptions

SAMPLE = [(7 * at * at + 3) % 60 for at in range(40)]


def prune(source, output, pattern, **settings):
    options = _native.PruneOptions()
    options.pattern = _native.PrunePattern[pattern]
    for name, value in settings.items():
        setattr(options, name, value)
    engine = EngineOptions(device="cpu").to_native(source)
    _native.prune_checkpoint(engine, [SAMPLE], str(output), options, lambda *_: None, lambda *_: None)
    return output


def logprobs(folder, **options):
    with hysparse.Engine(folder, **options) as engine:
        return [token.logprob for token in engine.generate(SAMPLE, max_tokens=1, prompt_logprobs=True).prompt_logprobs]


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def logprobs_of(model):
    with torch.no_grad():
        rows = model(input_ids=torch.tensor([SAMPLE])).logits[0].log_softmax(-1)
    return [rows[row, token].item() for row, token in enumerate(SAMPLE[1:])]


@pytest.mark.parametrize("pattern", ["two_of_four", "four_of_eight", "block", "channel"])
def test_it_prunes_what_wanda_does(checkout, tmp_path, pattern):
    source = checkout / "tests/data/families/qwen2"
    model = in_transformers(source)
    projections = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    energies = {}
    for name, module in projections.items():
        module.register_forward_pre_hook(
            lambda _, inputs, name=name: energies.update({name: inputs[0][0].square().sum(0)})
        )
    logprobs_of(model)
    for name, module in projections.items():
        scores = module.weight.square() * energies[name]
        rows, cols = scores.shape
        if pattern == "channel" and not name.endswith("down_proj"):
            continue
        height, width, window = {
            "two_of_four": (1, 1, 4),
            "four_of_eight": (1, 1, 8),
            "block": (4, 4, cols // 4),
            "channel": (rows, 1, cols),
        }[pattern]
        cells = scores.view(rows // height, height, -1, window, width).sum((1, 4), keepdim=True)
        kept = cells > cells.median(3, keepdim=True).values
        module.weight.view(rows // height, height, -1, window, width).mul_(kept)
        if pattern != "channel":
            module.weight.copy_(module.weight.bfloat16())

    expected = logprobs_of(model)
    assert logprobs(prune(source, tmp_path / "compact", pattern), device="cpu") == pytest.approx(expected, abs=1e-3)
    dense = in_transformers(prune(source, tmp_path / "dense", pattern, dense=True))
    assert logprobs_of(dense) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("pattern", ["two_of_four", "block", "channel"])
def test_transformers_reads_the_dense_form_in_int4(checkout, tmp_path, pattern):
    source = checkout / "tests/data/families/qwen3"
    theirs = logprobs_of(in_transformers(prune(source, tmp_path / "dense", pattern, int4=True, dense=True)))
    ours = logprobs(prune(source, tmp_path / "compact", pattern, int4=True), device="cpu")
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["2-4", "4-8-int4", "block-int4"])
def test_version_1_still_opens(checkout, name, device):
    """The expected values are Transformers'. Add a folder for each new version, and change none."""
    folder = checkout / "tests/data/sparse-weights/version-1" / name
    expected = json.loads((folder / "expected.json").read_text())
    assert logprobs(folder, device=device) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_quantising_on_loading_keeps_the_zeros(checkout, tmp_path, quantize):
    source = checkout / "tests/data/families/llama"
    folders = [prune(source, tmp_path / str(dense), "two_of_four", dense=dense) for dense in (False, True)]
    compact, dense = (logprobs(folder, device="cpu", quantize=quantize, group_size=128) for folder in folders)
    assert compact == pytest.approx(dense, abs=1e-3)


def test_the_command_reports_the_cost(command, tmp_path):
    data = tmp_path / "docs.jsonl"
    data.write_bytes(b'\xef\xbb\xbf{"text": "The key is 4711."}\r\n\r\n{"text": "What is the key?"}\r\n')
    arguments = ["prune", "--model", BUNDLED_MODEL, "--data", data, "--pattern", "2:4", "-o", tmp_path / "pruned"]
    report = command.json(*arguments, "--text-tokens", 64, "--device", "cpu")
    assert report["weight_bytes"]["after"] < report["weight_bytes"]["before"]
    assert report["perplexity"]["after"] != report["perplexity"]["before"]
    whole, pruned = (command.json("cost", model, "--context", "1k") for model in (BUNDLED_MODEL, tmp_path / "pruned"))
    assert pruned["weight_bytes"] < 0.8 * whole["weight_bytes"]
    assert pruned["prefill_flops"]["demand"] < 0.8 * whole["prefill_flops"]["demand"]
    assert "already exists" in command.refusal(*arguments)
    data.write_text('{"txt": "misspelt"}\n')
    assert "line 1" in command.refusal(*arguments)
