"""Which of a teacher's layers stay global, and where their entries come from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hysparse.conversion.material import ANSWER, Rows
from hysparse.conversion.settings import Shape
from hysparse.conversion.teacher import Teacher
from hysparse.error import Error

_LAYERS_PER_CACHE = 5


@dataclass(frozen=True)
class Layout:
    """Every layer reads a window, but for a source layer that is global."""

    sliding_window: int
    source_layer: int  # whose input gives the entries of every growing cache
    global_layers: list[int]
    rank: int


def choose_layout(teacher: Teacher, shape: Shape, questions: Rows) -> Layout:
    """The last layers that do not rotate, or if there are none, those that look answers up."""
    layers = teacher.layers
    # A rotating layer's unrotated entries are a second set, and must come from below it.
    highest_source = [index - layer.rotates for index, layer in enumerate(layers)]
    possible = [index for index, highest in enumerate(highest_source) if highest >= (shape.source_layer or 0)]
    if not possible:
        raise Error(f"none of the teacher's {len(layers)} layers is far enough above the source layer to be global")
    chosen = shape.global_layers
    if chosen is None:
        ranked = [index for index in possible if not layers[index].rotates]
        if not ranked:
            scores = _copying(teacher, questions, shape.sliding_window).tolist()
            ranked = sorted(possible, key=scores.__getitem__)
        chosen = ranked[-max(1, len(layers) // _LAYERS_PER_CACHE) :]
    if not chosen or not set(chosen) <= set(possible):
        raise Error(f"model.global_layers must list some of the layers from {possible[0]} to {possible[-1]}")
    source = highest_source[min(chosen)] if shape.source_layer is None else shape.source_layer
    return Layout(shape.sliding_window, source, sorted(set(chosen)), shape.rank)


@torch.no_grad()
def _copying(teacher: Teacher, rows: Rows, window: int) -> Tensor:
    """For each layer: the attention that goes, just before a token of an answer, to far copies of that token."""
    totals = torch.zeros(len(teacher.layers), device=teacher.device)
    for ids, kinds in zip(*rows, strict=True):
        asking = (kinds[1:] == ANSWER).nonzero()[:, 0]
        if not len(asking):
            continue
        state, angles = teacher.embed(ids[None]), teacher.angles(len(ids))
        distances = asking[:, None] - torch.arange(len(ids), device=ids.device)
        copies = (ids == ids[asking + 1, None]) & (distances >= min(window, len(ids) // 4))
        for index, layer in enumerate(teacher.layers):
            queries, keys, _ = layer.project(layer.norm(state))
            scores = layer.scores(layer.rotate(queries, angles), layer.rotate(keys, angles), asking, layer.window)
            totals[index] += (scores.softmax(-1) * copies).sum()
            state = layer(state, angles)
    return totals
