"""Without gradients the attention functions use the engine's kernels. PyTorch's, in f64, are the reference."""

import random

import pytest
import torch

from hysparse.training import attention, selecting_attention, sparse_attention, window_attention

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def run_all(query, key, value, sinks, window, block, recent, selection=None):
    full, chosen = selecting_attention(query, key, value, 8 * block, block=block, recent=recent)
    selection = chosen if selection is None else selection.to(query.device)
    outputs = [full, window_attention(query, key, value, window, sinks=sinks)]
    return [*outputs, sparse_attention(query, key, value, selection, sinks=sinks)], chosen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_the_engine_agrees_with_pytorch(monkeypatch, device, dtype, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    batch, groups, length = pick.randint(1, 3), pick.randint(1, 2), pick.randint(1, 200)
    heads, rows = groups * pick.choice([1, 3, 8]), pick.choice([length, pick.randint(1, length)])
    key_dim, value_dim = [(64, 64), (256, 256), (24, 16), (13, 20)][seed % 4]
    sizes = (heads, rows, key_dim), (groups, length, key_dim), (groups, length, value_dim)
    tensors = [*(torch.randn(batch, *size).to(dtype) for size in sizes), torch.randn(heads).to(dtype)]
    settings = pick.choice([1, 7, 64, 1 << 40]), pick.choice([1, 4]), pick.choice([0, 5])
    expected, selection = run_all(*(tensor.double() for tensor in tensors), *settings)

    monkeypatch.delattr(attention, "attend")
    outputs, chosen = run_all(*(tensor.to(device) for tensor in tensors), *settings, selection)
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.dtype == dtype
        torch.testing.assert_close(output.cpu().double(), wanted, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])
    same = (chosen.cpu().sort().values == selection.sort().values).all(-1)
    assert same.float().mean() >= (1 if dtype == torch.float32 else 0.9)  # bf16 rounds near-ties either way


@pytest.mark.parametrize("device", DEVICES)
def test_positions_outside_the_keys_are_not_read(device):
    heads = torch.randn(2, 1, 3, 8, device=device)
    selection = torch.tensor([1 << 30, -7, 0, 3], device=device).expand(2, 1, 3, 4)
    torch.testing.assert_close(sparse_attention(heads, heads, heads, selection), heads[:, :, :1].expand_as(heads))


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
def test_work_is_queued_on_the_callers_stream():
    heads = torch.zeros(1, 4, 256, 64, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        window_attention(heads, heads, heads, 16)  # the first call allocates, which waits for the GPU
        by_row = heads.transpose(1, 2).contiguous().transpose(1, 2)
        torch.cuda._sleep(200_000_000)
        by_row.fill_(1)
        assert window_attention(by_row, by_row, by_row, 16).min() > 0.99
