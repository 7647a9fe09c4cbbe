"""Attention without gradients, by the engine's kernels, on the caller's tensors and stream.

The kernels take [batch, rows, heads, dim]. That is how a projection lies in memory, so usually nothing is copied.
"""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hysparse.error import Error

_PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16"}


def can_run(*tensors: Tensor | None) -> bool:
    """Otherwise PyTorch's own kernels serve. The first tensor is the queries."""
    given = [tensor for tensor in tensors if tensor is not None]
    query = given[0]
    return (
        not torch.compiler.is_compiling()
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given))
        and all(tensor.device == query.device and type(tensor) in (Tensor, torch.nn.Parameter) for tensor in given)
        and query.dtype in _PRECISIONS
        and query.device in (torch.device("cpu"), torch.device("cuda", 0))
        and not (query.is_cuda and (torch.cuda.current_device() or torch.cuda.is_current_stream_capturing()))
        and _kernels(query) is not None
    )


def window(query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None, size: int) -> Tensor:
    key, value = (tensor[:, :, -(query.shape[2] + size - 1) :] for tensor in (key, value))
    return _run(query, key, value, scale, {"sinks": sinks}, window=min(size, key.shape[2]))


def selecting(
    query: Tensor, key: Tensor, value: Tensor, scale: float, top_k: int, block: int, recent: int
) -> tuple[Tensor, Tensor]:
    batch, groups, length, _ = key.shape
    capacity = top_k + recent
    selected = key.new_empty((batch, query.shape[2], groups, capacity), dtype=torch.int32)
    counts = selected.new_empty((*selected.shape[:3], 1))
    arrays = {"selected": selected, "counts": counts}
    output = _run(query, key, value, scale, arrays, capacity=capacity, top_k=top_k, block=block)
    selected -= _steps(key, batch)[:, None, None, None] * length
    return output, selected.masked_fill_(_steps(key, capacity) >= counts, -1).transpose(1, 2)


def sparse(query: Tensor, key: Tensor, value: Tensor, scale: float, sinks: Tensor | None, selection: Tensor) -> Tensor:
    batch, _, length, _ = key.shape
    # The kernels want the empty places last, and would read any memory that a wild position pointed at.
    positions = selection.transpose(1, 2).to(torch.int32)
    taken = (positions >= 0) & (positions < length)
    places = torch.where(taken, taken.cumsum(-1) - 1, selection.shape[-1])
    selected = positions.new_zeros((*positions.shape[:3], selection.shape[-1] + 1))
    selected.scatter_(-1, places, positions.where(taken, 0) + _steps(key, batch)[:, None, None, None] * length)
    arrays = {"sinks": sinks, "selected": selected, "counts": taken.sum(-1, dtype=torch.int32).contiguous()}
    return _run(query, key, value, scale, arrays, capacity=selected.shape[-1])


def _steps(like: Tensor, count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _run(
    query: Tensor, key: Tensor, value: Tensor, scale: float, extra: Mapping[str, Tensor | None], **settings: int
) -> Tensor:
    from hysparse import _native

    batch, heads, rows, key_dim = query.shape
    _, kv_heads, length, value_dim = value.shape
    queries = _dense(query.transpose(1, 2).to(query.dtype if query.is_cuda else torch.float32))
    output = queries.new_empty((batch, rows, heads, value_dim))
    arrays = {name: tensor for name, tensor in extra.items() if tensor is not None}
    if "sinks" in arrays:
        arrays["sinks"] = _dense(arrays["sinks"].float())
    arrays |= {"keys": _dense(key.transpose(1, 2)), "values": _dense(value.transpose(1, 2))}
    arrays |= {"queries": queries, "output": output, "slots": _steps(key, batch * length)}

    call = _native.AttentionCall()
    call.batch, call.rows, call.length, call.heads, call.kv_heads = batch, rows, length, heads, kv_heads
    call.key_dim, call.value_dim, call.scale = key_dim, value_dim, scale
    for name, number in (settings | {name: tensor.data_ptr() for name, tensor in arrays.items()}).items():
        setattr(call, name, number)
    _kernels(query).run(call)
    return output.transpose(1, 2).to(query.dtype)


def _kernels(query: Tensor) -> Any:
    stream = torch.cuda.current_stream().cuda_stream if query.is_cuda else 0
    return _open(query.device.type, _PRECISIONS[query.dtype], torch.get_num_threads(), stream, os.getpid())


@functools.lru_cache(maxsize=16)
def _open(device: str, precision: str, threads: int, stream: int, _process: int) -> Any:
    """Each stream needs its own scratch memory, and a forked process its own threads. None without that back end."""
    with contextlib.suppress(ImportError, Error):
        from hysparse._native import AttentionKernels, Device, Precision

        return AttentionKernels(Device[device], Precision[precision], threads, stream)
    return None
