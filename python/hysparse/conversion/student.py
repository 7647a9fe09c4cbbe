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
        return self.original(inputs) + functional.linear(functional.linear(inputs, self.down), self.up, self.shift)

    def tensors(self, name: str) -> dict[str, Tensor]:
        bias = self.shift + (0 if self.original.bias is None else self.original.bias)
        return {f"{name}.lora_A.weight": self.down, f"{name}.lora_B.weight": self.up, f"{name}.bias": bias}


class Read(nn.Module):
    """One softmax, with a sink and a gate for each head. A bridged one takes its entries from the source layer."""

    def __init__(
        self, layer: TeacherLayer, rank: int, *, window: int = 0, beyond: int = 0, bridged: bool = False
    ) -> None:
        super().__init__()
        self.layer, self.window, self.bridged = layer, window, bridged
        self.beyond = beyond  # the last tokens that another read is there for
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
        inputs = source * self.source_scale if self.bridged else inputs
        keys = self.layer.heads(self.key(inputs), "" if self.bridged else "k_norm")
        return self.rotate(keys, angles), self.layer.heads(self.value(inputs))

    def forward(self, queries: Tensor, inputs: Tensor, source: Tensor, angles: Angles) -> Tensor:
        queries, (keys, values) = self.rotate(queries, angles), self.entries(inputs, source, angles)
        heads = attend(
            queries.to(values), keys.to(values), values, self.layer.scale, sinks=self.sinks, window=self.window
        )
        return heads * self.gate(inputs).sigmoid().mT[..., None]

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
        self.layer, rank = layer, layout.rank
        self.query = Updated(layer.attention.q_proj, rank)
        self.output = Updated(layer.attention.o_proj, rank)
        self.reads = nn.ModuleList()
        is_global = index in layout.global_layers
        window = min(layout.sliding_window, layer.window or layout.sliding_window) * (layer.rotates or not is_global)
        if is_global:
            self.reads.append(Read(layer, rank, beyond=window, bridged=index > layout.source_layer))
        if window:
            self.reads.append(Read(layer, rank, window=window))

    def forward(self, inputs: Tensor, source: Tensor, angles: Angles) -> Tensor:
        queries = self.layer.heads(self.query(inputs), "q_norm")
        return self.output(joined(sum(read(queries, inputs, source, angles) for read in self.reads)))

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
        """What the bridges read."""
        count = self.layout.source_layer
        return self.teacher.layers[count].unit(self(ids, count))

    def forward(self, ids: Tensor, layers: int | None = None, *, recompute: bool = False) -> Tensor:
        """The states after so many layers."""
        state = source = self.teacher.embed(ids)  # no bridge reads this source
        angles = self.teacher.angles(ids.shape[1])
        for index, attention in enumerate(self.layers[:layers]):
            if index == self.layout.source_layer:
                source = attention.layer.unit(state)
            if recompute:
                state = checkpoint(attention.run_layer, state, source, angles, use_reentrant=False)
            else:
                state = attention.run_layer(state, source, angles)
        return state

    def save(self, folder: Path, teacher: str, revision: str | None, max_context: int) -> None:
        """In the format of docs/formats.md."""
        tensors = {
            f"model.layers.{index}.self_attn.{name}": tensor.bfloat16() if tensor.ndim > 1 else tensor
            for index, attention in enumerate(self.layers)
            for name, tensor in attention.tensors()
        }
        tensors["model.norm.weight"] = self.teacher.model.model.norm.weight.float()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "student.safetensors").write_bytes(save(tensors))  # save_file would hide it from other users
        settings = {"version": 1, "teacher": teacher, "revision": revision, "num_hidden_layers": len(self.layers)}
        settings |= {**dataclasses.asdict(self.layout), "max_context": max_context}
        (folder / STUDENT_FILE).write_text(json.dumps(settings, indent=1), encoding="utf-8")
