"""Adam moves every number equally far, so each tensor's learning rate follows the size that matters for it."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from hysparse.conversion.student import Attention, Student, Updated

_LOGIT = 10.0  # of sinks and gates


def make_optimizer(student: Student) -> torch.optim.Adam:
    """Each group has a `size`, by which to multiply the schedule's rate."""
    groups = [{"params": [weight], "size": size} for each in student.layers for weight, size in _sizes_in(each)]
    return torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-12, fused=True)


def _sizes_in(attention: Attention) -> Iterator[tuple[nn.Parameter, float]]:
    """A change of this much in each number would be about as large as the layer's own weights."""
    length = attention.layer.norm.weight.float().norm().item()  # of an input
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
                yield from ((projection.bias, output), (projection.weight, output * projection.in_features**-0.5))


def _of_update(projection: Updated, input_length: float) -> Iterator[tuple[nn.Parameter, float]]:
    (rank, columns), size = projection.down.shape, _rms(projection.original.weight)
    yield projection.down, columns**-0.5
    yield projection.up, size * (columns / rank) ** 0.5
    yield projection.shift, size * input_length


def _rms(weight: Tensor) -> float:
    return weight.float().square().mean().sqrt().item()
