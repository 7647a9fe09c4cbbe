"""Causal attention through PyTorch's fused kernels, with windows, selections and sinks.

The kernels are called below `scaled_dot_product_attention`, which hides each row's log-sum-exp. A sink only adds to
that sum, and the kernels' backward passes are exact when given the sum and the output that include it.
Tensors are [batch, heads, rows, dim], and the queries are the keys' last rows.
"""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
_CAUSAL_FROM_LAST_ROW = 2
_WIDEST_FLASH_HEAD = 256
_KEYS_FOR_EACH_GATHERED = 8  # with fewer, masking all the keys is faster than gathering the selected ones
_WORTH_COMPILING = 4096  # keys
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def rows_at_once(like: Tensor, elements_per_row: int) -> int:
    """How many rows of a mask or of scores to hold. The bound is what keeps memory linear in length."""
    rows = (1 << 28 if like.is_cuda else 1 << 20) // elements_per_row
    return max(rows // 64 * 64, 64 if like.is_cuda else 16)


@dataclass(frozen=True)
class Piece:
    """Some rows of an attention, with the keys that they can reach. Each KV head is a batch entry of its own."""

    rows: slice
    keys: slice
    mask: Tensor


def _pieces(query: Tensor, key: Tensor, window: int, selection: Tensor | None) -> Iterator[Piece]:
    rows, past = query.shape[2], key.shape[2] - query.shape[2]
    step = rows_at_once(query, len(key) * key.shape[2])
    if window and selection is None:
        step = max(min(window, 1024), 64)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        first_key = max(past + start - window + 1, 0) if window and selection is None else 0
        width = past + stop - first_key
        aligned = (width // 16 + 1) * 16  # for the CUDA kernel, and with a spare column for the selection's padding
        if selection is None:
            mask = query.new_full((1, 1, stop - start, aligned), -torch.inf)
            diagonal = past + start - first_key
            mask = mask.triu(diagonal + 1) + mask.tril(diagonal - (window or width))
        else:
            mask = query.new_full((len(key), 1, stop - start, aligned), -torch.inf)
            mask.scatter_(-1, selection[:, :, start:stop].long() % aligned, 0)
        yield Piece(slice(start, stop), slice(first_key, past + stop), mask[..., :width])


def _for_cuda(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    groups = query.shape[:2]
    heads = (tensor.expand(*groups, -1, -1).transpose(1, 2) for tensor in (query, key, value))
    return (*heads, mask.expand(*groups, -1, -1))


def _masked_forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    if not query.is_cuda:
        output, sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)
        return output, sums
    output, sums, *_ = aten._efficient_attention_forward(
        *_for_cuda(query, key, value, mask), None, None, None, None, 0.0, _CAUSAL_FROM_LAST_ROW, True, scale=scale
    )
    return output.transpose(1, 2), sums[..., : query.shape[2]]


def _masked_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    sums: Tensor,
    mask: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    if not query.is_cuda:
        return tuple(
            aten._scaled_dot_product_flash_attention_for_cpu_backward(
                gradient, query, key, value, output, sums, 0.0, False, attn_mask=mask, scale=scale
            )
        )
    rows, no_seed = query.shape[2], torch.empty((), dtype=torch.long)
    by_row = [tensor.transpose(1, 2).contiguous() for tensor in (gradient, output)]
    padded_sums = functional.pad(sums, (0, -rows % 32), value=torch.inf).contiguous()
    for_query, for_key, for_value, _ = aten._efficient_attention_backward(
        *(by_row[0], *_for_cuda(query, key, value, mask), by_row[1], None, None, rows, key.shape[2], padded_sums),
        *(0.0, no_seed, no_seed, _CAUSAL_FROM_LAST_ROW, False),
        scale=scale,
    )
    return for_query.transpose(1, 2), for_key.sum(2)[:, None], for_value.sum(2)[:, None]


def _flash_fits(query: Tensor, selection: Tensor | None) -> bool:
    return query.is_cuda and query.itemsize == 2 and query.shape[-1] <= _WIDEST_FLASH_HEAD and selection is None


def triton_fits(query: Tensor, key: Tensor) -> bool:
    sizes_fit = query.shape[-1] in (64, 128, 256) and query.shape[1] <= 64 * key.shape[1]
    return _HAS_TRITON and query.is_cuda and query.itemsize == 2 and sizes_fit and key.shape[2] >= _WORTH_COMPILING


def _gathering_pays(query: Tensor, key: Tensor, selection: Tensor) -> bool:
    return triton_fits(query, key) and key.shape[2] >= _KEYS_FOR_EACH_GATHERED * selection.shape[-1]


def _flash_window(window: int) -> dict[str, int]:
    return {"window_size_left": window - 1, "window_size_right": 0}


def _by_row(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def by_group(key: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [tensor.reshape(len(key) * key.shape[1], -1, *tensor.shape[2:]) for tensor in tensors]


def _forward(
    query: Tensor, key: Tensor, value: Tensor, selection: Tensor | None, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    if _flash_fits(query, selection):
        lengths = query.shape[2], key.shape[2]
        output, sums, *_ = aten._flash_attention_forward(
            *_by_row(query, key, value), None, None, *lengths, 0.0, True, False, scale=scale, **_flash_window(window)
        )
        return output.transpose(1, 2), sums
    q, k, v = by_group(key, query, key, value)
    selection = None if selection is None else by_group(key, selection)[0]
    if selection is not None and _gathering_pays(q, k, selection):
        from hysparse.training import triton_kernels

        output, sums = triton_kernels.sparse_forward(q, k, v, selection, scale)
    else:
        parts = [
            _masked_forward(q[:, :, piece.rows], k[:, :, piece.keys], v[:, :, piece.keys], piece.mask, scale)
            for piece in _pieces(q, k, window, selection)
        ]
        output, sums = (torch.cat(each, 2) for each in zip(*parts, strict=True))
    return output.reshape(query.shape), sums.reshape(query.shape[:3])


def log_sums(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """[batch, heads, rows]: the log-sum-exp of causal attention."""
    return _forward(_unit_stride(query), _unit_stride(key), _unit_stride(key), None, 0, scale)[1]


def _backward(
    gradient: Tensor, saved: list[Tensor], selection: Tensor | None, window: int, scale: float
) -> list[Tensor]:
    query, key, value, output, sums = saved
    if _flash_fits(query, selection):
        no_seed = torch.empty(2, dtype=torch.uint64, device=query.device)
        return _by_row(
            *aten._flash_attention_backward(
                *(*_by_row(gradient, query, key, value, output), sums, None, None, query.shape[2], key.shape[2]),
                *(0.0, True, no_seed, no_seed),
                scale=scale,
                **_flash_window(window),
            )
        )
    grouped = by_group(key, gradient, *saved)
    selection = None if selection is None else by_group(key, selection)[0]
    if selection is not None and _gathering_pays(grouped[1], grouped[2], selection):
        from hysparse.training import triton_kernels

        results = triton_kernels.sparse_backward(grouped, selection, scale)
    else:
        results = _backward_in_pieces(grouped, selection, window, scale)
    return [result.reshape(tensor.shape) for result, tensor in zip(results, (query, key, value), strict=True)]


def _backward_in_pieces(tensors: list[Tensor], selection: Tensor | None, window: int, scale: float) -> list[Tensor]:
    gradient, query, key, value, output, sums = tensors
    results = [torch.empty_like(query), *(torch.zeros_like(each, dtype=sums.dtype) for each in (key, value))]
    for piece in _pieces(query, key, window, selection):
        rows, keys = (slice(None), slice(None), piece.rows), (slice(None), slice(None), piece.keys)
        parts = _masked_backward(
            gradient[rows], query[rows], key[keys], value[keys], output[rows], sums[rows], piece.mask, scale
        )
        results[0][rows] = parts[0]
        results[1][keys] += parts[1]
        results[2][keys] += parts[2]
    return results


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        selection: Tensor | None,
        window: int,
        scale: float,
    ) -> Tensor:
        output, sums = _forward(query, key, value, selection, window, scale)
        if sinks is not None:
            output *= torch.sigmoid(sums - sinks[:, None])[..., None].to(output.dtype)
            sums = torch.logaddexp(sums, sinks[:, None].to(sums.dtype))
        ctx.save_for_backward(query, key, value, output, sums, sinks, selection)
        ctx.settings = window, scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, sinks, selection = ctx.saved_tensors
        gradient = _unit_stride(gradient)
        for_sinks = None
        if sinks is not None:
            output, sums = saved[3:]
            for_sinks = -((gradient * output).sum(-1, dtype=sums.dtype) * (sinks[:, None] - sums).exp()).sum((0, 2))
        return (*_backward(gradient, saved, selection, *ctx.settings), for_sinks, None, None, None)


def _unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    *,
    sinks: Tensor | None = None,
    window: int = 0,
    selection: Tensor | None = None,
) -> Tensor:
    """Over the selection, or else the window, or else every key up to the row's own."""
    if window:
        key, value = (tensor[:, :, -(query.shape[2] + window - 1) :] for tensor in (key, value))
    value_dim = value.shape[-1]
    dim = -(-max(query.shape[-1], value_dim) // 8) * 8  # the kernels want one size of head, in steps of eight
    query, key, value = (
        _unit_stride(tensor) if tensor.shape[-1] == dim else functional.pad(tensor, (0, dim - tensor.shape[-1]))
        for tensor in (query, key, value)
    )
    plain = sinks is None and selection is None and not window and query.shape[2] == key.shape[2]
    if plain and (_flash_fits(query, None) or not query.is_cuda):
        output = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
    else:
        with torch.autocast(query.device.type, enabled=False):
            output = _Attention.apply(query, key, value, sinks, selection, window, scale)
    return output if dim == value_dim else output[..., :value_dim]
