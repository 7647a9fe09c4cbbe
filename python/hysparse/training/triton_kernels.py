"""Kernels for long sequences on a GPU: sparse attention that reads only the selected keys, and selection's scores.

Each KV head of each sequence is a group. Queries are [groups, heads, rows, dim], keys and values
[groups, 1, length, dim], and a selection [groups, 1, rows, places]. In attention, a program takes one row of a group.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _row(rows, HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_TILE: tl.constexpr):
    heads = tl.arange(0, HEAD_TILE)
    sums_at = (tl.program_id(1).to(tl.int64) * HEADS + heads) * rows + tl.program_id(0)
    return sums_at, sums_at[:, None] * DIM + tl.arange(0, DIM), heads < HEADS


@triton.jit
def _selected(selection, first, rows, length, places, DIM: tl.constexpr, TILE: tl.constexpr):
    group, tile = tl.program_id(1).to(tl.int64), first + tl.arange(0, TILE)
    tokens = tl.load(selection + (group * rows + tl.program_id(0)) * places + tile, tile < places, -1)
    return (group * length + tokens)[:, None] * DIM + tl.arange(0, DIM), (tokens >= 0) & (tokens < length)


@triton.jit(do_not_specialize=["rows", "length"])
def _forward(
    query, key, value, selection, output, sums, scale, rows, length,
    PLACES: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sums_at, row_at, is_head = _row(rows, HEADS, DIM, HEAD_TILE)
    q = tl.load(query + row_at, is_head[:, None], 0.0)
    top, total = tl.full([HEAD_TILE], -1e30, tl.float32), tl.zeros([HEAD_TILE], tl.float32)
    mixed = tl.zeros([HEAD_TILE, DIM], tl.float32)
    for first in range(0, PLACES, TILE):
        at, taken = _selected(selection, first, rows, length, PLACES, DIM, TILE)
        k, v = tl.load(key + at, taken[:, None], 0.0), tl.load(value + at, taken[:, None], 0.0)
        scores = tl.where(taken[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None])
        top, total = new_top, total * fading + tl.sum(weights, 1)
    total = tl.maximum(total, 1e-30)
    tl.store(output + row_at, (mixed / total[:, None]).to(q.dtype), is_head[:, None])
    tl.store(sums + sums_at, top + tl.log(total), is_head)


@triton.jit(do_not_specialize=["rows", "length"])
def _backward(
    gradient, query, key, value, output, sums, selection, for_query, for_key, for_value, scale, rows, length,
    PLACES: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    sums_at, row_at, is_head = _row(rows, HEADS, DIM, HEAD_TILE)
    q, g = tl.load(query + row_at, is_head[:, None], 0.0), tl.load(gradient + row_at, is_head[:, None], 0.0)
    mean = tl.sum(g.to(tl.float32) * tl.load(output + row_at, is_head[:, None], 0.0).to(tl.float32), 1)
    log_total = tl.load(sums + sums_at, is_head, 0.0)
    for_q = tl.zeros([HEAD_TILE, DIM], tl.float32)
    for first in range(0, PLACES, TILE):
        at, taken = _selected(selection, first, rows, length, PLACES, DIM, TILE)
        k, v = tl.load(key + at, taken[:, None], 0.0), tl.load(value + at, taken[:, None], 0.0)
        weights = tl.where(taken[None, :], tl.exp(tl.dot(q, tl.trans(k)) * scale - log_total[:, None]), 0.0)
        for_scores = (weights * (tl.dot(g, tl.trans(v)) - mean[:, None]) * scale).to(q.dtype)
        for_q = tl.dot(for_scores, k, for_q)
        tl.atomic_add(for_key + at, tl.dot(tl.trans(for_scores), q), taken[:, None], sem="relaxed")
        tl.atomic_add(for_value + at, tl.dot(tl.trans(weights.to(g.dtype)), g), taken[:, None], sem="relaxed")
    tl.store(for_query + row_at, for_q.to(q.dtype), is_head[:, None])


@triton.jit(do_not_specialize=["rows", "length"])
def _scores(query, key, sums, scores, scale, rows, length, HEADS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr):
    group, dims = tl.program_id(2).to(tl.int64), tl.arange(0, DIM)
    tokens, row = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    k = tl.load(key + (group * length + tokens)[:, None] * DIM + dims, (tokens < length)[:, None], 0.0)
    best = tl.full([TILE, TILE], float("-inf"), tl.float32)
    for head in range(HEADS):
        at = (group * HEADS + head) * rows + row
        q = tl.load(query + at[:, None] * DIM + dims, (row < rows)[:, None], 0.0)
        best = tl.maximum(best, tl.dot(q, tl.trans(k)) * scale - tl.load(sums + at, row < rows, 0.0)[:, None])
    tl.store(scores + (group * rows + row)[:, None] * length + tokens, best, (row < rows)[:, None] & (tokens < length))


def token_scores(tensors: list[Tensor], scale: float) -> Tensor:
    """From query, key and log-sum-exp, [groups, rows, length] of the heads' highest log-probability, unmasked."""
    query, key, sums = (tensor.contiguous() for tensor in tensors)
    (groups, heads, rows, dim), length, tile = query.shape, key.shape[2], 64
    scores = sums.new_empty(groups, rows, length)
    with torch.cuda.device_of(query):
        grid = triton.cdiv(length, tile), triton.cdiv(rows, tile), groups
        _scores[grid](query, key, sums, scores, scale, rows, length, heads, dim, tile)
    return scores


def _launch(kernel: triton.JITFunction, query: Tensor, key: Tensor, places: int, *arguments: Tensor | float) -> None:
    groups, heads, rows, dim = query.shape
    head_tile = max(triton.next_power_of_2(heads), 16)
    warps = min(max(head_tile * dim // 1024, 2), 8)
    with torch.cuda.device_of(query):
        kernel[rows, groups](*arguments, rows, key.shape[2], places, heads, dim, head_tile, 32, num_warps=warps)


def sparse_forward(query: Tensor, key: Tensor, value: Tensor, selection: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and each row's log-sum-exp."""
    inputs = [tensor.contiguous() for tensor in (query, key, value, selection)]
    results = query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=torch.float32)
    _launch(_forward, query, key, selection.shape[-1], *inputs, *results, scale)
    return results


def sparse_backward(tensors: list[Tensor], selection: Tensor, scale: float) -> list[Tensor]:
    """From the output's gradient, query, key, value, output and log-sum-exp, the gradients of query, key and value."""
    query, key = tensors[1:3]
    inputs = [tensor.contiguous() for tensor in (*tensors, selection)]
    results = [query.new_empty(query.shape), *key.new_zeros(2, *key.shape, dtype=torch.float32)]
    _launch(_backward, query, key, selection.shape[-1], *inputs, *results, scale)
    return results
