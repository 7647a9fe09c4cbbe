"""The tokens that a full layer picks for the sparse layers after it."""

import torch
from torch import Tensor
from torch.nn import functional

from hysparse.training.fused import by_group, log_sums, rows_at_once, triton_fits

_BLOCK_TIE = 1e-4  # as in the engine


def _token_scores(query: Tensor, key: Tensor, sums: Tensor | None, scale: float) -> Tensor:
    """[batch, KV heads, rows, keys]: the highest log-probability among the KV head's query heads."""
    batch, groups, keys, dim = key.shape
    rows = query.shape[2]
    if sums is not None:
        from hysparse.training import triton_kernels

        return triton_kernels.token_scores(by_group(key, query, key, sums), scale).view(batch, groups, rows, keys)
    query, key = query.reshape(batch * groups, -1, dim), key.flatten(0, 1).mT
    if query.is_cuda and query.itemsize == 2:
        scores = torch.bmm(query, key, torch.float32).mul_(scale)
    else:
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = (query.to(wide) * scale) @ key.to(wide)
    scores = scores.view(batch, groups, -1, rows, keys)
    scores[..., -rows:] += scores.new_full((rows, rows), -torch.inf).triu(1)
    return scores.log_softmax(-1).amax(2)


def _best(scores: Tensor, count: int) -> Tensor:
    """The earlier wins a tie, which `topk` holds to only on CUDA."""
    if scores.is_cuda:
        return scores.topk(min(count, scores.shape[-1]), sorted=False).indices
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


@torch.no_grad()
def select(query: Tensor, key: Tensor, scale: float, top_k: int, block: int, recent: int) -> Tensor:
    batch, groups, length, _ = key.shape
    rows = query.shape[2]
    past = length - rows
    chosen = torch.full((batch, groups, rows, top_k + recent), -1, dtype=torch.int32, device=key.device)
    tokens = torch.arange(max(length, block, recent), device=key.device)
    sums = log_sums(query, key, scale) if triton_fits(query, key) else None
    step = rows_at_once(query, batch * length * (query.shape[1] if sums is None else groups))
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        keys = past + stop
        last_candidate = tokens[past + start : keys, None] - recent
        if keys - recent <= top_k:
            picks = tokens[: max(keys - recent, 0)]
        else:
            with torch.autocast(key.device.type, enabled=False):
                own_sums = None if sums is None else sums[:, :, start:stop]
                scores = _token_scores(query[:, :, start:stop], key[:, :, :keys], own_sums, scale)
            edge = max(past + start - recent, 0)
            scores[..., edge:].masked_fill_(tokens[edge:keys] > last_candidate, -torch.inf)
            if block > 1:
                scores = (
                    functional.pad(scores, (0, -keys % block), value=-torch.inf).unflatten(-1, (-1, block)).amax(-1)
                )
                last = scores.topk(min(top_k // block, scores.shape[-1])).values[..., -1:]
                scores = last.where((scores - last).abs() <= _BLOCK_TIE, scores)
            picks = (_best(scores, top_k // block)[..., None] * block + tokens[:block]).flatten(-2)
        chosen[:, :, start:stop, : picks.shape[-1]] = picks.where(picks <= last_candidate, -1)
    chosen[..., top_k:] = (tokens[past:length, None] - tokens[:recent]).clamp(min=-1)
    return chosen
