"""The three kinds of attention, for any PyTorch module.

As in `scaled_dot_product_attention`, queries are [batch, heads, rows, dim], and keys and values [batch, KV heads,
length, dim]. The queries are the last rows of the sequence. Scores are scaled by 1/√dim unless `scale` is given.
`sinks`, [heads], adds one unscaled logit with no value to each head's softmax. Memory is linear in length.
Where no gradient is needed, the engine's kernels do the work if they can.
"""

import torch
from torch import Tensor

from hysparse.error import Error
from hysparse.training import engine_attention
from hysparse.training.fused import attend
from hysparse.training.selection import select


def window_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int, *, sinks: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Each row attends to the last `window` tokens, itself included."""
    if window < 1:
        raise Error(f"the window must hold at least one token, not {window}")
    query, key, value, scale = _checked(query, key, value, sinks, scale)
    if engine_attention.can_run(query, key, value, sinks):
        return engine_attention.window(query, key, value, scale, sinks, window)
    return attend(query, key, value, scale, sinks=sinks, window=window)


def selecting_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    top_k: int,
    *,
    block: int = 1,
    recent: int = 0,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Causal attention, and for each row and KV head the `top_k` tokens that it weighed most, and the `recent` last.

    The selection is int32 [batch, KV heads, rows, top_k + recent]: positions in no order, and -1 for empty places.
    """
    if block < 1 or top_k < 1 or top_k % block or recent < 0:
        raise Error("top_k must be a positive multiple of block, and recent must not be negative")
    query, key, value, scale = _checked(query, key, value, None, scale)
    if engine_attention.can_run(query, key, value):
        return engine_attention.selecting(query, key, value, scale, top_k, block, recent)
    return attend(query, key, value, scale), select(query, key, scale, top_k, block, recent)


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    selection: Tensor,
    *,
    sinks: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Each row attends to its selection: distinct positions, none after the row's own, and -1 for empty places."""
    query, key, value, scale = _checked(query, key, value, sinks, scale)
    if selection.shape[:-1] != (*key.shape[:2], query.shape[2]) or selection.is_floating_point():
        raise Error(f"the selection must be integers [batch, KV heads, rows, places], not {list(selection.shape)}")
    if engine_attention.can_run(query, key, value, sinks, selection):
        return engine_attention.sparse(query, key, value, scale, sinks, selection)
    return attend(query, key, value, scale, sinks=sinks, selection=selection)


def full_attention(query: Tensor, key: Tensor, value: Tensor, *, scale: float | None = None) -> Tensor:
    return attend(*_checked(query, key, value, None, scale))


def _checked(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor, Tensor, float]:
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and query.shape[::3] == key.shape[::3]
        and min(query.numel(), value.numel()) > 0
        and query.shape[1] % key.shape[1] == 0
        and query.shape[2] <= key.shape[2]
    ):
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (query, key, value))
        raise Error(f"queries, keys and values do not fit together as [batch, heads, rows, dim]: {shapes}")
    if sinks is not None and sinks.shape != query.shape[1:2]:
        raise Error(f"{query.shape[1]} heads need as many sinks, not {list(sinks.shape)}")
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    return query.to(dtype), key.to(dtype), value.to(dtype), query.shape[-1] ** -0.5 if scale is None else scale
