"""One layer: residual streams around attention and an FFN. Every tensor holds the last rows of the sequence."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from hysparse.training.attention import full_attention, selecting_attention, sparse_attention, window_attention
from hysparse.training.config import FULL, SLIDING, SPARSE, HySparseConfig
from hysparse.training.feed_forward import Dense, Routed


class Rotation:
    def __init__(self, theta: float | None, dim: int, positions: Tensor) -> None:
        self.dim = dim if theta else 0
        if theta and dim:
            pairs = torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device)
            angles = positions[:, None] * theta ** (-pairs / dim)
            self.cos = angles.cos().repeat(1, 2)
            self.sin = torch.cat((-angles.sin(), angles.sin()), -1)

    def __call__(self, heads: Tensor) -> Tensor:
        """Takes [batch, rows, heads, dim], and gives [batch, heads, rows, dim]."""
        if self.dim:
            cos, sin = (table[-heads.shape[1] :, None].to(heads.dtype) for table in (self.cos, self.sin))
            turned, kept = heads.split((self.dim, heads.shape[-1] - self.dim), -1)
            heads = torch.cat((torch.addcmul(turned * cos, turned.roll(self.dim // 2, -1), sin), kept), -1)
        return heads.transpose(1, 2)


class Context(NamedTuple):
    """What all the layers of one pass share."""

    window_rotation: Rotation
    global_rotation: Rotation
    cache: Cache | None = None
    key_bias: Tensor | None = None


class Selected(NamedTuple):
    """What a full layer leaves for the sparse layers after it."""

    keys: Tensor
    values: Tensor
    tokens: Tensor


class Scale(nn.Module):
    """A norm's weight. The normalised input is shared with bridged layers, so it is worked out apart."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, unit: Tensor) -> Tensor:
        scaled, device = unit * self.weight, unit.device.type
        return scaled.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else scaled


def rms(rows: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(rows, rows.shape[-1:], eps=epsilon)


def last(rows: Tensor, count: int) -> Tensor:
    """Slicing everything would still cost a copy in the backward pass."""
    return rows if count >= rows.shape[1] else rows[:, -count:]


class Attention(nn.Module):
    def __init__(self, config: HySparseConfig, kind: str, index: int, *, bridged: bool, selects: bool) -> None:
        super().__init__()
        self.config, self.kind, self.index, self.selects = config, kind, index, selects
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.gated = kind == SPARSE and config.sparse_local == "gated"
        self.q_proj = nn.Linear(hidden, heads * config.head_dim, bias=False)
        self.o_proj = nn.Linear(heads * config.v_head_dim, hidden, bias=False)
        if kind != SPARSE or self.gated:
            self.k_proj = nn.Linear(hidden, config.num_key_value_heads * config.head_dim, bias=False)
            self.v_proj = nn.Linear(hidden, config.num_key_value_heads * config.v_head_dim, bias=False)
        if bridged:
            self.kv_norm = Scale(hidden)
        gates = heads * (config.v_head_dim if config.attention_gate == "element" else 1)
        if kind != FULL:
            self.sinks = nn.Parameter(torch.zeros(heads))
            self.gate_proj = nn.Linear(hidden, gates, bias=False)
        if self.gated:
            self.window_sinks = nn.Parameter(torch.zeros(heads))
            self.window_gate_proj = nn.Linear(hidden, gates, bias=False)

    def forward(
        self, inputs: Tensor, rows: int, context: Context, source: Tensor | None, selected: Selected | None
    ) -> tuple[Tensor, Selected | None]:
        asking = last(inputs, rows)
        queries = self.q_proj(asking).unflatten(-1, (-1, self.config.head_dim))
        if self.kind == FULL:
            output, selected = self._full(queries, inputs if source is None else self.kv_norm(source), context)
            output = output.transpose(1, 2)
        elif self.kind == SLIDING:
            output = _gate(self._window(queries, inputs, self.sinks, context), self.gate_proj(asking))
        else:
            assert selected is not None
            output = _gate(self._sparse(queries, selected, context), self.gate_proj(asking))
            if self.gated:
                window = self._window(queries, inputs, self.window_sinks, context)
                output = output + _gate(window, self.window_gate_proj(asking))
        return self.o_proj(output.flatten(2)), selected

    def _entries(self, inputs: Tensor, rotation: Rotation, cache: Cache | None) -> tuple[Tensor, Tensor]:
        heads = (self.config.num_key_value_heads, -1)
        keys = rotation(self.k_proj(inputs).unflatten(-1, heads))
        values = self.v_proj(inputs).unflatten(-1, heads).transpose(1, 2)
        return (keys, values) if cache is None else cache.update(keys, values, self.index)

    def _window(self, queries: Tensor, inputs: Tensor, sinks: Tensor, context: Context) -> Tensor:
        keys, values = self._entries(inputs, context.window_rotation, context.cache)
        return window_attention(context.window_rotation(queries), keys, values, self.config.sliding_window, sinks=sinks)

    def _full(self, queries: Tensor, inputs: Tensor, context: Context) -> tuple[Tensor, Selected | None]:
        config, scale = self.config, self.config.head_dim**-0.5
        queries = context.global_rotation(queries)
        keys, values = self._entries(inputs, context.global_rotation, context.cache)
        biased = keys
        if context.key_bias is not None:  # as one more dimension, which the fused kernels can take
            bias = (context.key_bias / scale).to(keys.dtype)[:, None, :, None].expand(*keys.shape[:3], 1)
            queries, biased = functional.pad(queries, (0, 1), value=1.0), torch.cat((keys, bias), -1)
            queries, biased = (functional.pad(each, (0, -each.shape[-1] % 8)) for each in (queries, biased))
        if not self.selects:
            return full_attention(queries, biased, values, scale=scale), None
        recent = config.sliding_window if config.sparse_local == "forced" else 0
        output, tokens = selecting_attention(
            queries, biased, values, config.sparse_top_k, block=config.sparse_block_size, recent=recent, scale=scale
        )
        return output, Selected(keys, values, tokens)

    def _sparse(self, queries: Tensor, selected: Selected, context: Context) -> Tensor:
        keys, values, tokens = selected
        tokens = tokens[:, :, -queries.shape[1] :]
        return sparse_attention(context.global_rotation(queries), keys, values, tokens, sinks=self.sinks)


def _gate(heads: Tensor, logits: Tensor) -> Tensor:
    return heads.transpose(1, 2) * logits.unflatten(-1, (heads.shape[1], -1)).sigmoid()


class Layer(GradientCheckpointingLayer):
    def __init__(self, config: HySparseConfig, attention: Attention, mlp: Dense | Routed, streams: int) -> None:
        super().__init__()
        hidden, self.epsilon = config.hidden_size, config.rms_norm_eps
        self.input_layernorm, self.post_attention_layernorm = Scale(hidden), Scale(hidden)
        self.self_attn, self.mlp = attention, mlp
        self.attn_mix = nn.Linear(streams * hidden, 2 * streams) if streams > 1 else None
        self.mlp_mix = nn.Linear(streams * hidden, 2 * streams) if streams > 1 else None

    def forward(
        self, streams: Tensor, rows: int, context: Context, source: Tensor | None, selected: Selected | None
    ) -> tuple[Tensor, Tensor, Selected | None]:
        """Gives the last `rows` of the streams [batch, rows, streams, hidden], and its normalised input."""
        unit, inputs, shares = self.before_attention(streams)
        update, selected = self.self_attn(inputs, rows, context, source, selected)
        (streams,) = self.after_attention(last(streams, rows), update, None if shares is None else last(shares, rows))
        return streams, unit, selected

    def before_attention(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        unit, shares = self._read(streams, self.attn_mix)
        return unit, self.input_layernorm(unit), shares

    def after_attention(self, streams: Tensor, update: Tensor, shares: Tensor | None) -> tuple[Tensor]:
        streams = _add(streams, update, shares)
        unit, shares = self._read(streams, self.mlp_mix)
        return (_add(streams, self.mlp(self.post_attention_layernorm(unit)), shares),)

    def _read(self, streams: Tensor, mix: nn.Linear | None) -> tuple[Tensor, Tensor | None]:
        if mix is None:
            return rms(streams.squeeze(2), self.epsilon), None
        reads, writes = mix(rms(streams.flatten(2), self.epsilon)).to(streams.dtype).sigmoid()[..., None].chunk(2, 2)
        return rms((reads * streams).sum(2), self.epsilon), 2 * writes


def _add(streams: Tensor, update: Tensor, shares: Tensor | None) -> Tensor:
    if shares is None:
        return streams + update[:, :, None]
    return torch.addcmul(streams, shares, update[:, :, None])
