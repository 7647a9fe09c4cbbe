"""The student in PyTorch: its teacher's frozen weights, and the few that are its own."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from hysparse.conversion.layout import Layout
from hysparse.conversion.teacher import Angles, Teacher, TeacherLayer, joined
from hysparse.options import STUDENT_FILE
from hysparse.training.fused import attend

_GLOBAL_RANKS = 4  # times the layout's, for the queries and outputs of global layers, which must learn a new job


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A student's own weights stay in f32 beside a teacher's in bf16."""
    return functional.linear(inputs, weight.to(inputs), None if bias is None else bias.to(inputs))


class Updated(nn.Module):
    """A teacher's projection, with a low rank and a bias added."""

    def __init__(self, original: nn.Linear, rank: int) -> None:
        super().__init__()
        self._original = (original,)  # in a tuple, it is not one of the student's own modules
        rows, columns = original.weight.shape
        self.down = nn.Parameter(torch.randn(rank, columns) * columns**-0.5)
        self.up = nn.Parameter(torch.zeros(rows, rank))
        self.shift = nn.Parameter(torch.zeros(rows))

    @property
    def original(self) -> nn.Linear:
        return self._original[0]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.original(inputs) + _linear(_linear(inputs, self.down), self.up, self.shift)

    def tensors(self, name: str) -> dict[str, Tensor]:
        bias = self.shift + (0 if self.original.bias is None else self.original.bias)
        return {f"{name}.lora_A.weight": self.down, f"{name}.lora_B.weight": self.up, f"{name}.bias": bias}


class Read(nn.Module):
    """One softmax, with a sink and a gate for each head. Without a window, its entries come from the source layer."""

    def __init__(self, layer: TeacherLayer, rank: int, *, window: int = 0, beyond: int = 0) -> None:
        super().__init__()
        self.layer, self.window = layer, window
        self.beyond = beyond  # the last tokens that another read is there for
        self.bridged = bridged = beyond > 0
        originals = layer.attention.k_proj, layer.attention.v_proj
        width, hidden = originals[0].weight.shape
        self.key, self.value = (nn.Linear(hidden, width) if bridged else Updated(each, rank) for each in originals)
        self.register_buffer("source_scale", torch.ones(hidden) if bridged else None)
        heads = len(layer.attention.q_proj.weight) // layer.dim
        self.sinks = nn.Parameter(torch.zeros(heads))
        self.gate = nn.Linear(hidden, heads)
        nn.init.zeros_(self.gate.weight)

    def rotate(self, heads: Tensor, angles: Angles) -> Tensor:
        return heads if self.bridged else self.layer.rotate(heads, angles)

    def entries(self, inputs: Tensor, source: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        if self.bridged:
            bridges = self.key, self.value
            keys, values = (_linear(source, each.weight * self.source_scale, each.bias) for each in bridges)
            return self.layer.heads(keys), self.layer.heads(values)
        inputs = inputs if self.window else source * self.layer.norm_weight
        return self.rotate(self.layer.heads(self.key(inputs), "k_norm"), angles), self.layer.heads(self.value(inputs))

    def forward(self, queries: Tensor, inputs: Tensor, source: Tensor, angles: Angles) -> Tensor:
        queries, (keys, values) = self.rotate(queries, angles), self.entries(inputs, source, angles)
        heads = attend(queries, keys, values, self.layer.scale, sinks=self.sinks, window=self.window)
        return heads * _linear(inputs, self.gate.weight, self.gate.bias).sigmoid().mT[..., None]

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        own = {"sinks": self.sinks, "gate_proj.weight": self.gate.weight, "gate_proj.bias": self.gate.bias}
        tensors = {prefix + name: tensor for name, tensor in own.items()}
        if not self.bridged:
            return tensors | self.key.tensors("k_proj") | self.value.tensors("v_proj")
        tensors["bridge_kv_norm.weight"] = self.source_scale
        for name, projection in ("k", self.key), ("v", self.value):
            tensors |= dict(projection.named_parameters(f"bridge_{name}_proj"))
        return tensors


class Attention(nn.Module):
    def __init__(self, layer: TeacherLayer, index: int, layout: Layout) -> None:
        super().__init__()
        self.layer, rank, is_global = layer, layout.rank, index in layout.global_layers
        self.query = Updated(layer.attention.q_proj, rank * _GLOBAL_RANKS**is_global)
        self.output = Updated(layer.attention.o_proj, rank * _GLOBAL_RANKS**is_global)
        window = min(layout.sliding_window, layer.window or layout.sliding_window)
        if is_global and index == layout.source_layer:
            self.reads = nn.ModuleList([Read(layer, rank)])
        else:
            bridged = [Read(layer, rank, beyond=window)] if is_global else []
            self.reads = nn.ModuleList([*bridged, Read(layer, rank, window=window)])

    def forward(self, inputs: Tensor, source: Tensor, angles: Angles) -> Tensor:
        queries = self.layer.heads(self.query(inputs), "q_norm")
        first, *others = (read(queries, inputs, source, angles) for read in self.reads)
        return self.output(joined(sum(others, first)))

    def run_layer(self, state: Tensor, source: Tensor, angles: Angles) -> Tensor:
        return self.layer.finish(state, self(self.layer.norm(state), source, angles))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from (self.query.tensors("q_proj") | self.output.tensors("o_proj")).items()
        for read, prefix in zip(self.reads, ("", "window_"), strict=False):
            yield from read.tensors(prefix).items()


class Student(nn.Module):
    def __init__(self, teacher: Teacher, layout: Layout) -> None:
        super().__init__()
        self.teacher, self.layout = teacher, layout
        self.layers = nn.ModuleList(Attention(layer, index, layout) for index, layer in enumerate(teacher.layers))
        self.to(teacher.device)

    def source(self, ids: Tensor) -> Tensor:
        """What the global layers read."""
        count = self.layout.source_layer
        return self.teacher.layers[count].unit(self(ids, layers=count))

    @torch.no_grad()
    def context(self, rows: Tensor) -> Tensor | None:
        """The source of these rows, as one. Their first tokens would draw attention, and are left out."""
        return torch.cat([self.source(ids)[:, 1:] for ids in rows.split(1)], 1) if len(rows) else None

    def forward(
        self, ids: Tensor, context: Tensor | None = None, *, layers: int | None = None, recompute: bool = False
    ) -> Tensor:
        """The states after so many layers. Global layers know no positions, so a `context` lies as if far before."""
        state = source = self.teacher.embed(ids)  # no layer reads this source
        angles = self.teacher.angles(ids.shape[1])
        for index, attention in enumerate(self.layers[:layers]):
            if index == self.layout.source_layer:
                source = attention.layer.unit(state)
                source = source if context is None else torch.cat((context, source), 1)
            if recompute:
                state = checkpoint(attention.run_layer, state, source, angles, use_reentrant=False)
            else:
                state = attention.run_layer(state, source, angles)
        return state

    def save(self, folder: Path, teacher: str, revision: str | None, max_context: int) -> None:
        """In the format of docs/formats.md."""
        tensors = {"model.norm.weight": self.teacher.model.model.norm.weight.float()}
        for index, attention in enumerate(self.layers):
            for name, tensor in attention.tensors():
                tensors |= _stored(f"model.layers.{index}.self_attn.{name}", tensor.detach())
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "student.safetensors").write_bytes(save(tensors))  # save_file would hide it from other users
        settings = {"version": 1, "teacher": teacher, "revision": revision, "num_hidden_layers": len(self.layers)}
        settings |= {**dataclasses.asdict(self.layout), "max_context": max_context}
        del settings["rank"]  # each tensor has its own
        (folder / STUDENT_FILE).write_text(json.dumps(settings, indent=1), encoding="utf-8")


def _stored(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """A matrix takes 8 bits. A bridge's columns are of one size, so it needs no exponents."""
    if tensor.ndim == 1:
        return {name: tensor}
    in_integers = "bridge" in name
    scales = tensor.abs().amax(1).clamp(min=1e-30) / (127 if in_integers else 448)
    codes = tensor / scales[:, None]
    return {
        name: codes.round().to(torch.int8) if in_integers else codes.to(torch.float8_e4m3fn),
        f"{name}_scale": scales,
    }
