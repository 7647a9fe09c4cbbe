"""The engine's guesses are those of the PyTorch model's multi-token-prediction layer."""

import json

import pytest
import torch

import hysparse
from hysparse.training import HySparseConfig, HySparseForCausalLM


@pytest.mark.parametrize(("case", "boundary"), [("hysparse2", 2), ("odd-gated", 0)])
def test_guesses_are_pytorchs(checkout, drafts, tmp_path, case, boundary):
    settings = json.loads((checkout / "tests/data/cases" / case / "config.json").read_text())
    torch.manual_seed(0)
    model = HySparseForCausalLM(HySparseConfig(**settings, mtp_boundary=boundary, mtp_intermediate_size=24)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1)
    model.save_pretrained(tmp_path)

    # After a prompt of one token, the layer's window holds the same in both.
    with hysparse.Engine(tmp_path, dtype="f32", speculation="always") as engine:
        ids, guesses = drafts(engine, [0])
    logits = model(torch.tensor([ids]), labels=torch.tensor([ids])).mtp_logits[0]
    assert guesses == {position: logits[position - 2].argmax().item() for position in guesses}
