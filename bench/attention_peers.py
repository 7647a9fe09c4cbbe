"""Times PyTorch's attention on the cases of attention_bench, in bf16, and prints a JSON line for each.

The peers apply no sinks or gates, and skip the causal mask where it hides under 1% of the scores.
"""

import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
TOP_K = 1024
WINDOW = 128

Call = Callable[[], object]
Peers = Iterator[tuple[str, Call]]


def normal(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def sdpa(backend: str, queries: Tensor, keys: Tensor, values: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(BACKENDS[backend]):
        return scaled_dot_product_attention(queries, keys, values, is_causal=causal, enable_gqa=True)


def full(heads: int, kv_heads: int, key_dim: int, value_dim: int, rows: int, length: int) -> Peers:
    queries = normal(1, heads, rows, key_dim)
    keys, values = normal(1, kv_heads, length, key_dim), normal(1, kv_heads, length, value_dim)
    for backend in BACKENDS if key_dim == value_dim else ["cudnn"]:
        yield backend, partial(sdpa, backend, queries, keys, values, rows == length)
        if rows != length:
            packed = queries.view(1, kv_heads, -1, key_dim)
            yield f"{backend}, heads as rows", partial(sdpa, backend, packed, keys, values)


def select(length: int) -> Peers:
    queries, keys, values = normal(64, 256), normal(length, 256), normal(length, 256)

    def probabilities() -> Tensor:
        return torch.softmax((queries / 16) @ keys.T, dim=-1)

    def best(weights: Tensor) -> Tensor:
        return weights[:, :-WINDOW].amax(0).topk(TOP_K, sorted=False).indices

    def beside_flash() -> object:
        return sdpa("flash", queries[None, None], keys[None, None], values[None, None]), best(probabilities())

    def sharing_weights() -> object:
        weights = probabilities()
        return weights @ values, best(weights)

    yield "flash + topk", beside_flash
    yield "matmul + topk", sharing_weights


def sparse(rows: int, length: int) -> Peers:
    queries, keys, values = normal(rows, 1, 64, 256), normal(length, 256), normal(length, 256)
    slots = torch.randint(length, (rows, 1, TOP_K + WINDOW), device="cuda").sort().values

    def gathered(backend: str) -> Tensor:
        return sdpa(backend, queries, keys[slots], values[slots])

    for backend in BACKENDS:
        yield f"gather + {backend}", partial(gathered, backend)


def window(rows: int) -> Peers:
    def visible(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (key <= row) & (row - key < WINDOW)

    mask = create_block_mask(visible, None, None, rows, rows)
    inputs = normal(1, 64, rows, 256), normal(1, 1, rows, 256), normal(1, 1, rows, 256)
    yield "flex", partial(torch.compile(flex_attention), *inputs, block_mask=mask, enable_gqa=True)


CASES = {
    "window 16k": window(1 << 14),
    "full 1525 x 128k": full(64, 1, 256, 256, 1525, 1 << 17),
    "full 1 x 1M": full(64, 1, 256, 256, 1, 1 << 20),
    "select 1 x 1M": select(1 << 20),
    "sparse 4096 x 1152 of 16k": sparse(4096, 1 << 14),
    "sparse 4096 x 1152 of 128k": sparse(4096, 1 << 17),
    "sparse 1 x 1152": sparse(1, 1 << 17),
    "192/128 full 2048 x 128k": full(64, 4, 192, 128, 2048, 1 << 17),
    "128 full 8k x 8k": full(32, 8, 128, 128, 1 << 13, 1 << 13),
}


def elapsed(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def milliseconds(call: Call) -> float:
    """The median of five replays of a graph that holds some 10 ms of calls."""
    call()
    calls = math.ceil(10 / elapsed(call))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return statistics.median([elapsed(graph.replay) for _ in range(7)][2:]) / calls


def main() -> None:
    for case, peers in CASES.items():
        for peer, call in peers:
            try:
                print(json.dumps({"case": case, "by": peer, "ms": milliseconds(call)}), flush=True)
            except RuntimeError as error:  # not every back end has every shape
                print(f"{case}: no {peer}: {str(error).splitlines()[0]}", file=sys.stderr)


if __name__ == "__main__":
    main()
