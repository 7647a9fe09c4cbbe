"""The public attention functions, against dense attention in f64."""

import random

import pytest
import torch

from hysparse.error import Error
from hysparse.training import fused, selecting_attention, selection, sparse_attention, window_attention

SETTINGS = [("cpu", torch.float64, 1e-9), ("cpu", torch.float32, 1e-4)]
if torch.cuda.is_available():
    SETTINGS += [("cuda", torch.float32, 1e-4), ("cuda", torch.bfloat16, 3e-2)]


def dense(query, key, value, allowed, sinks=None):
    """Gives the output and the probabilities. `allowed` is [batch, KV heads, rows, keys]."""
    key, value, allowed = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value, allowed))
    scores = (query @ key.mT / query.shape[-1] ** 0.5).masked_fill(~allowed, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:3], 1)), -1)
    probabilities = scores.softmax(-1)[..., : key.shape[2]]
    return probabilities @ value, probabilities


class Problem:
    def __init__(self, seed, device, dtype):
        self.pick = pick = random.Random(seed)
        torch.manual_seed(seed)
        batch, self.groups, self.length = pick.randint(1, 2), pick.randint(1, 2), pick.randint(1, 150)
        heads, self.rows = self.groups * pick.randint(1, 3), pick.choice([self.length, pick.randint(1, self.length)])
        key_dim, value_dim = [(64, 64), (24, 16), (13, 20), (192, 128), (64, 64), (128, 128), (256, 256), (64, 64)][
            seed
        ]
        sizes = (heads, self.rows, key_dim), (self.groups, self.length, key_dim), (self.groups, self.length, value_dim)
        tensors = [*(torch.randn(batch, *size).to(dtype) for size in sizes), torch.randn(heads).to(dtype)]
        self.exact = [x.double().clone().requires_grad_() for x in tensors]
        self.given = [x.to(device).requires_grad_() for x in tensors]
        distance = torch.arange(self.length)[-self.rows :, None] - torch.arange(self.length)
        self.distance = distance.expand(batch, self.groups, -1, -1)

    def check(self, output, expected, tolerance):
        weights = torch.randn_like(expected)
        gradients = torch.autograd.grad(output, self.given, weights.to(output), materialize_grads=True)
        wanted = torch.autograd.grad(expected, self.exact, weights, materialize_grads=True)
        for got, want in zip((output, *gradients), (expected, *wanted), strict=True):
            assert (got.cpu() - want).abs().max() <= tolerance * max(want.abs().max(), 1)


@pytest.fixture(params=[(seed, *each) for seed in range(8) for each in SETTINGS], ids="seed{0[0]}-{0[1]}-{0[2]}".format)
def case(request, monkeypatch):
    seed, device, dtype, tolerance = request.param
    if seed >= 4:  # Triton's kernels, where there is a GPU
        monkeypatch.setattr(fused, "_WORTH_COMPILING", 0)
        monkeypatch.setattr(fused, "_KEYS_FOR_EACH_GATHERED", 0)
    if seed % 2:
        for module in (fused, selection):
            monkeypatch.setattr(module, "rows_at_once", lambda *_: 48)
    return Problem(seed, device, dtype), tolerance


def test_window(case):
    problem, tolerance = case
    window = problem.pick.choice([1, 7, 64, 200])
    output = window_attention(*problem.given[:3], window, sinks=problem.given[3])
    allowed = (problem.distance >= 0) & (problem.distance < window)
    problem.check(output, dense(*problem.exact[:3], allowed, problem.exact[3])[0], tolerance)


def test_selecting(case):
    problem, tolerance = case
    block, recent = problem.pick.choice([1, 1, 4]), problem.pick.choice([0, 5])
    output, chosen = selecting_attention(*problem.given[:3], 3 * block, block=block, recent=recent)
    expected, probabilities = dense(*problem.exact[:3], problem.distance >= 0)
    problem.check(output, expected, tolerance)
    scores = probabilities.unflatten(1, (problem.groups, -1)).amax(2).flatten(0, 1).tolist()
    for group_scores, group_chosen in zip(scores, chosen.flatten(0, 1).tolist(), strict=True):
        for position, (row, got) in enumerate(
            zip(group_scores, group_chosen, strict=True), problem.length - problem.rows
        ):
            candidates = range(position - recent + 1)
            blocks = [candidates[start : start + block] for start in candidates[::block]]
            best = sorted(blocks, key=lambda tokens: -max(row[token] for token in tokens))[:3]
            wanted = [token for tokens in best for token in tokens] + list(range(len(candidates), position + 1))
            assert sorted(token for token in got if token != -1) == sorted(wanted)


def test_sparse(case):
    problem, tolerance = case
    keys = torch.rand(problem.distance.shape).masked_fill(problem.distance < 0, -1)
    values, chosen = keys.topk(min(problem.pick.choice([9, 70]), problem.length))
    allowed = torch.zeros_like(keys, dtype=torch.bool).scatter(-1, chosen, values >= 0)
    chosen = chosen.where(values >= 0, -1).to(problem.given[0].device)
    output = sparse_attention(*problem.given[:3], chosen, sinks=problem.given[3])
    problem.check(output, dense(*problem.exact[:3], allowed, problem.exact[3])[0], tolerance)


@pytest.mark.parametrize("device", sorted({device for device, _, _ in SETTINGS}))
@pytest.mark.parametrize("length", [100, 20_000])
def test_the_earlier_token_wins_a_tie(device, length):
    keys = torch.ones(1, 1, length, 8, device=device, requires_grad=True)
    _, chosen = selecting_attention(keys[:, :, -2:], keys, keys, 8, block=2)
    assert chosen.sort().values.tolist() == [[[list(range(8))] * 2]]


def test_what_is_kept_for_the_backward_pass_is_linear_in_length():
    def kept(length):
        sizes, heads = [], torch.randn(1, 1, length, 8, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.untyped_storage().nbytes()), id):
            window_attention(heads, heads, heads, 16)
            sparse_attention(heads, heads, heads, selecting_attention(heads, heads, heads, 8)[1])
        return sum(sizes)

    assert 0 < kept(512) <= 2 * kept(256)


def test_shapes_that_do_not_fit_are_refused():
    heads = torch.zeros(1, 2, 4, 8)
    with pytest.raises(Error, match="do not fit together"):
        window_attention(heads, heads[:, :, :3], heads[:, :, :3], 2)
    with pytest.raises(Error, match="sinks"):
        window_attention(heads, heads, heads, 2, sinks=torch.zeros(3))
    with pytest.raises(Error, match="multiple of block"):
        selecting_attention(heads, heads, heads, 3, block=2)
    with pytest.raises(Error, match="the selection must be"):
        sparse_attention(heads, heads, heads, torch.zeros(1, 1, 4, 2, dtype=torch.int32))
