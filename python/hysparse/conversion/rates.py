"""The optimizers move every number equally far, so each tensor's rate follows the size that matters for it."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hysparse.conversion.student import Attention, Student, Updated
from hysparse.training.optimizer import Muon

_LOGIT = 10.0  # of sinks and gates
_BRIDGE = 4.0  # times a low rank's step, which goes in few directions


def make_optimizers(student: Student) -> list[torch.optim.Optimizer]:
    """Each group has a `size`, by which to multiply the schedule's rate. Powers of two make few groups."""
    by_size: list[dict[float, list[nn.Parameter]]] = [defaultdict(list), defaultdict(list)]
    for attention in student.layers:
        for weight, size in _sizes_in(attention):
            by_size[weight.ndim - 1][2.0 ** round(math.log2(size))].append(weight)
    vectors, matrices = ([{"params": each[size], "size": size} for size in each] for each in by_size)
    adam = torch.optim.Adam(vectors, betas=(0.9, 0.95), eps=1e-12, fused=True)
    return [adam, Muon(matrices, {"momentum": 0.9, "weight_decay": 0})]


def _sizes_in(attention: Attention) -> Iterator[tuple[nn.Parameter, float]]:
    """A change of this much in each number would be about as large as the layer's own weights."""
    length = attention.layer.norm_weight.float().norm().item()  # of an input
    yield from _of_update(attention.query, length)
    yield from _of_update(attention.output, _rms(attention.layer.attention.v_proj.weight) * length**2)
    for read in attention.reads:
        yield from ((read.sinks, _LOGIT), (read.gate.bias, _LOGIT), (read.gate.weight, 1 / length))
        for projection, original in (
            (read.key, attention.layer.attention.k_proj),
            (read.value, attention.layer.attention.v_proj),
        ):
            if isinstance(projection, Updated):
                yield from _of_update(projection, length)
            else:
                output = _rms(original.weight) * length
                yield projection.bias, output
                yield projection.weight, _BRIDGE * output * projection.in_features**-0.5


def _of_update(projection: Updated, input_length: float) -> Iterator[tuple[nn.Parameter, float]]:
    (rank, columns), size = projection.down.shape, _rms(projection.original.weight)
    yield projection.down, columns**-0.5
    yield projection.up, size * (columns / rank) ** 0.5
    yield projection.shift, size * input_length


def _rms(weight: Tensor) -> float:
    return weight.float().square().mean().sqrt().item()
