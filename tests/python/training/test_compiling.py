import copy
import functools

import torch

from hysparse.training import HySparseForCausalLM
from hysparse.training.compiling import compile_layer


def test_layers_and_shapes_share_two_graphs_and_give_the_same_gradients(checkout, monkeypatch):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record))
    plain = HySparseForCausalLM.from_pretrained(checkout / "python/hysparse/models/needle-4m", dtype=torch.float32)
    compiled = copy.deepcopy(plain)
    for layer in compiled.model.layers:
        compile_layer(layer)
    for shape, kept in [((2, 20), 0), ((1, 140), 5)]:
        ids = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))
        for model in (plain, compiled):
            model(ids, labels=ids, logits_to_keep=kept).loss.backward()
    assert len(graphs) == 2
    for expected, actual in zip(plain.parameters(), compiled.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, rtol=1e-3, atol=1e-4)
