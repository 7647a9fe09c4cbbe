"""The student's start, in closed form: layer by layer, as near to its teacher as the layout allows.

A read's sink stands for the keys that it cannot see, and for the first token, on which teachers rest their attention.
Together they count as one token with a mean key and a mean value. A sink has neither, so that key is subtracted from
every key, and that value from every value and added to the output again, which comes to the same.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hysparse.conversion.student import Attention, Read, Student
from hysparse.conversion.teacher import Angles, TeacherLayer, joined

_SAMPLED_ROWS = 128  # of each row of tokens, these have their scores studied
_RIDGE = 0.25  # in tokens, for each input dimension
_FIRST_SHARE = 0.05  # of a fit's weight, that of first tokens
_WIDEST_GATE = 0.98  # one that is quite open or shut would not learn


class _Sample(NamedTuple):
    """A layer's view of some tokens, as a batch of one row or of first tokens."""

    inputs: Tensor
    source: Tensor  # the student's
    queries: Tensor
    keys: Tensor
    values: Tensor


@torch.no_grad()
def fit_start(student: Student, rows: Tensor, first_tokens: Tensor) -> Iterator[None]:
    """Yields after each layer."""
    teacher, boundary = student.teacher, student.layout.source_layer
    batches = [first_tokens, *rows.split(1)]
    angles = [teacher.angles(1), *[teacher.angles(rows.shape[1])] * len(rows)]
    states = sources = [teacher.embed(ids) for ids in batches]  # no layer reads these sources
    for index, attention in enumerate(student.layers):
        layer = attention.layer
        if index == boundary:
            sources = [student.source(ids) for ids in batches]
        _fit_layer(attention, states, sources, angles[-1])
        states = [layer(state, each) for state, each in zip(states, angles, strict=True)]
        yield


def _fit_layer(attention: Attention, states: Sequence[Tensor], sources: Sequence[Tensor], angles: Angles) -> None:
    """The first of the states are those of first tokens."""
    layer = attention.layer
    inputs = [layer.norm(state) for state in states]
    first, *rows = (_Sample(each, source, *layer.project(each)) for each, source in zip(inputs, sources, strict=True))
    scores = _Scores(layer, angles)
    taught = [scores.of_teacher(row).softmax(-1) for row in rows]
    unseen = [scores.mean_unseen(read, rows, taught) for read in attention.reads]
    mean_value = unseen[-1][1]
    for read, (mean_key, _) in zip(attention.reads, unseen, strict=True):
        if read.bridged:
            _fit_bridge(read, first, rows, angles, mean_value)
        else:
            _hide_first_token(read, first, rows)
        _subtract(read, mean_key, mean_value, angles)
    restored = mean_value[:, None].expand(*taught[0].shape[:2], -1)
    attention.output.shift.copy_(attention.output.original.weight.float() @ restored.flatten())
    wanted = [
        weights @ (row.values[0].float() - mean_value[:, None])[:, None]
        for row, weights in zip(rows, taught, strict=True)
    ]
    _fit_sinks(attention.reads, [scores.without_sink(read, rows) for read in attention.reads], _by_head(wanted))


class _Scores:
    """Attention at some rows, written out: [KV heads, query heads of each, rows, keys]."""

    def __init__(self, layer: TeacherLayer, angles: Angles) -> None:
        self._layer, self._angles = layer, angles
        self._keys = torch.arange(len(angles.cos), device=angles.cos.device)
        # Most chats are short, so early rows count for more.
        places = torch.linspace(0, 1, _SAMPLED_ROWS + 1, device=angles.cos.device)[1:]
        self._rows = (places.square() * (len(self._keys) - 1)).ceil().long().unique()
        self._distances = self._rows[:, None] - self._keys

    def of_teacher(self, row: _Sample) -> Tensor:
        layer, angles = self._layer, self._angles
        return layer.scores(layer.rotate(row.queries, angles), layer.rotate(row.keys, angles), self._rows, layer.window)

    def mean_unseen(self, read: Read, rows: Sequence[_Sample], taught: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """[KV heads, dim]: the key, as an unrotated query meets it, and the value that the read's sink stands for."""
        layer, angles = self._layer, self._angles
        unseen = self._distances >= read.window if read.window else self._distances < read.beyond
        weights = torch.stack([each.sum(1) for each in taught]) * (unseen | (self._keys == 0))
        keys = weights @ torch.cat([layer.rotate(row.keys, angles) for row in rows]).float()
        values = weights @ torch.cat([row.values for row in rows]).float()
        mass = weights.sum((0, 2, 3)).clamp(min=1e-9)[:, None]
        return layer.rotate(keys, angles.at(self._rows).inverse()).sum((0, 2)) / mass, values.sum((0, 2)) / mass

    def without_sink(self, read: Read, rows: Sequence[_Sample]) -> tuple[Tensor, Tensor]:
        """A read's outputs, [heads, rows, dim], and the log-sum-exp of its scores, [heads, rows]."""
        outputs, sums = [], []
        for row in rows:
            keys, values = read.entries(row.inputs, row.source, self._angles)
            scores = self._layer.scores(read.rotate(row.queries, self._angles), keys, self._rows, read.window)
            outputs.append(scores.softmax(-1) @ values[0, :, None].float())
            sums.append(scores.logsumexp(-1))
        return _by_head(outputs), _by_head(sums)


def _by_head(rows: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(rows), 2).flatten(0, 1)


def _least_squares(
    first: tuple[Tensor, Tensor], others: Sequence[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor, Tensor]:
    """Of pairs of inputs and targets. Gives a scale for each input dimension, and the weights and bias after it."""
    inputs, targets = (torch.cat(each).float() for each in zip(*others, strict=True))
    scale = inputs.square().mean(0).clamp(min=1e-12).rsqrt()
    weights = inputs.new_ones(len(inputs) + len(first[0]), 1)
    weights[len(inputs) :] = _FIRST_SHARE * len(inputs) / len(first[0])
    inputs, targets = torch.cat((inputs, first[0].float())) * scale, torch.cat((targets, first[1].float()))
    inputs = torch.nn.functional.pad(inputs, (0, 1), value=1.0)
    ridge = torch.nn.functional.pad(torch.full_like(scale, _RIDGE * len(scale)), (0, 1)).diag()
    weighted = (inputs * weights).T
    solution = torch.linalg.solve((weighted @ inputs + ridge).double(), (weighted @ targets).double()).float()
    return scale, solution[:-1].T, solution[-1]


def _fit_bridge(read: Read, first: _Sample, rows: Sequence[_Sample], angles: Angles, mean_value: Tensor) -> None:
    far = angles.at(slice(min(read.beyond, len(angles.cos) - 1), None)).mean().inverse()
    pairs = [
        (row.source[0, 1:], torch.cat((joined(read.layer.rotate(row.keys, far)), joined(row.values)), -1)[0, 1:])
        for row in rows
    ]
    mean_key = torch.stack([targets.float().mean(0) for _, targets in pairs]).mean(0).chunk(2)[0]
    hidden = torch.cat((mean_key, mean_value.flatten())).expand(len(first.source), -1)
    scale, weights, bias = _least_squares((first.source[:, 0], hidden), pairs)
    read.source_scale.copy_(scale)
    for projection, own_weights, own_bias in zip((read.key, read.value), weights.chunk(2), bias.chunk(2), strict=True):
        projection.weight.copy_(own_weights)
        projection.bias.copy_(own_bias)


def _hide_first_token(read: Read, first: _Sample, rows: Sequence[_Sample]) -> None:
    """One rank of the update gives it an ordinary key. Else it would count twice while it is in view."""
    firsts, others = first.inputs[:, 0], [row.inputs[0, 1:] for row in rows]
    pairs = [(each, each.new_zeros(len(each), 1)) for each in others]
    scale, weights, bias = _least_squares((firsts, firsts.new_ones(len(firsts), 1)), pairs)
    change = torch.cat(others).float().mean(0) - firsts.float().mean(0)
    detector, change = weights[0] * scale, read.key.original.weight.float() @ change
    size = detector.norm().clamp(min=1e-12)
    read.key.down[0], read.key.up[:, 0] = detector / size, change * size
    read.key.shift.copy_(change * bias)


def _subtract(read: Read, key: Tensor, value: Tensor, angles: Angles) -> None:
    (read.value.bias if read.bridged else read.value.shift).sub_(value.flatten())
    if read.bridged:
        read.key.bias.sub_(key.flatten())
    elif not read.layer.has_head_norms:  # a norm would undo it
        # It turns with the keys, so it serves only in the dimensions that hardly turn within the window.
        read.key.shift.sub_(read.layer.rotate(key, angles.at(slice(read.window or None)).mean()).flatten())


def _fit_sinks(reads: Sequence[Read], found: Sequence[tuple[Tensor, Tensor]], wanted: Tensor) -> None:
    """Tries sinks for each head, each with its best gate. Two reads take turns at what the other leaves."""
    given = [torch.zeros_like(wanted) for _ in reads]
    for turn in range(4 * len(reads) - 3):
        index = -1 - turn % len(reads)
        read, (outputs, sums) = reads[index], found[index]
        left = wanted - sum(given) + given[index]
        candidates = sums.median(1, keepdim=True).values + torch.linspace(-12, 12, 97, device=sums.device)
        kept = (sums[:, None] - candidates[..., None]).sigmoid()
        overlap = (kept @ (outputs * left).sum(-1, keepdim=True))[..., 0]
        size = (kept.square() @ outputs.square().sum(-1, keepdim=True))[..., 0].clamp(min=1e-20)
        gates = (overlap / size).clamp(1 - _WIDEST_GATE, _WIDEST_GATE)
        best = (gates * (gates * size - 2 * overlap)).argmin(1, keepdim=True)
        sinks, gates = candidates.gather(1, best), gates.gather(1, best)
        given[index] = (gates * (sums - sinks).sigmoid())[..., None] * outputs
        read.sinks.copy_(sinks[:, 0])
        read.gate.bias.copy_(gates[:, 0].logit())
