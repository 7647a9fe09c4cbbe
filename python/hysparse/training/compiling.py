"""Compiles what a layer does to each row alone, which is mostly passes over the residual streams.

All layers and all shapes of batch share the two graphs, so compiling takes half a minute whatever the depth.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hysparse.training.layer import Layer

RowWise = Callable[..., tuple[Tensor | None, ...]]


def compile_layer(layer: Layer) -> None:
    for name in ("before_attention", "after_attention"):
        setattr(layer, name, _compiled(getattr(layer, name)))


def _compiled(function: RowWise) -> RowWise:
    compiled = torch.compile(function)

    def run(streams: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():  # not worth a second pair of graphs
            return function(streams, *others)
        outputs = compiled(*(None if each is None else _as_one_sequence(each) for each in (streams, *others)))
        return tuple(None if each is None else each.view(len(streams), -1, *each.shape[2:]) for each in outputs)

    return run


def _as_one_sequence(rows: Tensor) -> Tensor:
    rows = rows.contiguous().flatten(0, 1)[None]
    torch._dynamo.maybe_mark_dynamic(rows, 1)
    return rows
