"""The engine's guesses are those of the PyTorch model's multi-token-prediction layer."""

import json

import pytest
import torch

import hysparse
from hysparse.training import HySparseConfig, HySparseForCausalLM

ALLOWED = [3, 4, 5]  # so few that a random layer is often right


@pytest.mark.parametrize(("case", "boundary"), [("hysparse2", 2), ("odd-gated", 0)])
def test_guesses_are_right_exactly_where_pytorchs_are(checkout, tmp_path, case, boundary):
    settings = json.loads((checkout / "tests/data/cases" / case / "config.json").read_text())
    torch.manual_seed(0)
    model = HySparseForCausalLM(HySparseConfig(**settings, mtp_boundary=boundary, mtp_intermediate_size=24)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1)
    model.save_pretrained(tmp_path)

    # After a prompt of one token, the layer's window holds the same in both.
    sampling = hysparse.Sampling(logit_bias=dict.fromkeys(ALLOWED, 50))
    with hysparse.Engine(tmp_path, dtype="f32") as engine:
        outputs = [engine.generate([first], max_tokens=100, sampling=sampling, ignore_eos=True) for first in range(4)]
    for first, output in enumerate(outputs):
        ids = torch.tensor([[first, *(token.id for token in output.tokens)]])
        guesses = model(ids, labels=ids).mtp_logits[0, :, ALLOWED].argmax(-1)
        position, drafted, accepted = 2, 0, 0
        while position < 100:
            right = int(ALLOWED[guesses[position - 2]] == ids[0, position])
            position, drafted, accepted = position + 1 + right, drafted + 1, accepted + right
        assert (output.usage.drafted_tokens, output.usage.accepted_tokens) == (drafted, accepted)
    assert 0 < sum(each.usage.accepted_tokens for each in outputs) < sum(each.usage.drafted_tokens for each in outputs)
