"""A Transformers model taken apart, so that a student can run on its weights and a layer can be studied alone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from hysparse.training.fused import attend
from hysparse.training.layer import rms

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


class Angles(NamedTuple):
    """RoPE's tables, [rows, dim]. The first half of `sin` is negated."""

    cos: Tensor
    sin: Tensor

    def rotate(self, heads: Tensor) -> Tensor:
        swapped = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return torch.addcmul(heads * self.cos.to(heads.dtype), swapped, self.sin.to(heads.dtype))

    def at(self, rows: Tensor | slice) -> "Angles":
        return Angles(self.cos[rows], self.sin[rows])

    def mean(self) -> "Angles":
        """What is left of a rotation whose distance is unknown: the dimensions that turn slowly."""
        return Angles(self.cos.mean(0), self.sin.mean(0))

    def inverse(self) -> "Angles":
        return Angles(self.cos, -self.sin)


class TeacherLayer:
    """Heads are [batch, heads, rows, dim], and states [batch, rows, hidden]."""

    def __init__(self, layer: nn.Module, window: int) -> None:
        self.attention, self.norm_weight, self.window = layer.self_attn, layer.input_layernorm.weight, window
        self.rotates = bool(getattr(self.attention, "use_rope", True))
        self.dim, self.scale = self.attention.head_dim, self.attention.scaling
        self.has_head_norms = hasattr(self.attention, "k_norm")
        self._layer = layer

    def norm(self, state: Tensor) -> Tensor:
        return _normed(state, self._layer.input_layernorm)

    def unit(self, state: Tensor) -> Tensor:
        """Normalised, without the norm's weight."""
        return rms(state, self._layer.input_layernorm.variance_epsilon)

    def heads(self, projected: Tensor, norm: str = "") -> Tensor:
        heads = projected.unflatten(-1, (-1, self.dim))
        return (_normed(heads, getattr(self.attention, norm)) if norm and self.has_head_norms else heads).transpose(
            1, 2
        )

    def project(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, before any rotation."""
        own = self.attention
        queries, keys = self.heads(own.q_proj(inputs), "q_norm"), self.heads(own.k_proj(inputs), "k_norm")
        return queries, keys, self.heads(own.v_proj(inputs))

    def rotate(self, heads: Tensor, angles: Angles) -> Tensor:
        return angles.rotate(heads) if self.rotates else heads

    def scores(self, queries: Tensor, keys: Tensor, rows: Tensor, window: int) -> Tensor:
        """Of some rows of a batch of one: [KV heads, query heads of each, rows, keys]."""
        distances = rows[:, None] - torch.arange(keys.shape[2], device=rows.device)
        hidden = (distances < 0) | (distances >= (window or keys.shape[2]))
        grouped = self.scale * queries[0, :, rows].unflatten(0, (keys.shape[1], -1)).float()
        return (grouped @ keys[0, :, None].float().mT).masked_fill_(hidden, -torch.inf)

    def attend(self, inputs: Tensor, angles: Angles) -> Tensor:
        queries, keys, values = self.project(inputs)
        heads = attend(self.rotate(queries, angles), self.rotate(keys, angles), values, self.scale, window=self.window)
        return self.attention.o_proj(joined(heads))

    def finish(self, state: Tensor, attended: Tensor) -> Tensor:
        state = state + attended
        return state + self._layer.mlp(_normed(state, self._layer.post_attention_layernorm))

    def __call__(self, state: Tensor, angles: Angles) -> Tensor:
        return self.finish(state, self.attend(self.norm(state), angles))


class Teacher:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model, config = model.requires_grad_(False).eval(), model.config
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        window = 0 if config.model_type == "llama" else config.sliding_window or 0
        self.layers = [
            TeacherLayer(layer, window if kind == "sliding_attention" else 0)
            for layer, kind in zip(model.model.layers, kinds, strict=True)
        ]
        self.device = model.device

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.model.embed_tokens(ids)

    def angles(self, length: int) -> Angles:
        positions = torch.arange(length, device=self.device)[None]
        cos, sin = self.model.model.rotary_emb(positions.float(), positions)
        first, second = sin[0].chunk(2, -1)
        return Angles(cos[0], torch.cat((-first, second), -1))

    def __call__(self, ids: Tensor) -> Tensor:
        """The last layer's states."""
        state, angles = self.embed(ids), self.angles(ids.shape[1])
        for layer in self.layers:
            state = layer(state, angles)
        return state

    def logits(self, state: Tensor) -> Tensor:
        return self.model.lm_head(_normed(state, self.model.model.norm))


def _normed(state: Tensor, norm: nn.Module) -> Tensor:
    """In one kernel, where Transformers takes eight."""
    return functional.rms_norm(state, state.shape[-1:], norm.weight, norm.variance_epsilon)


def joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)
