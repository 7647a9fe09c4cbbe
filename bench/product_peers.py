"""Times PyTorch's products on the cases of product_bench, in bf16, and prints a JSON line for each."""

import json
import math
from collections.abc import Iterator
from functools import partial

import torch
from attention_peers import Call, milliseconds, normal
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, silu

HIDDEN, HEADS, CHUNK = 2048, 64 * 256, 16384
EXPERTS, CHOSEN, EXPERT_WIDTH = 512, 10, 512
DISTINCT_BYTES = 512e6

# Several calls take turns if one alone would find its weights in L2.
Peers = Iterator[tuple[str, list[Call]]]


def weight(*shape: int) -> Tensor:
    return normal(*shape).mul_(shape[-1] ** -0.5)


def swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return silu(gate) * up


def product(rows: int, outputs: int, inputs: int) -> Peers:
    source = normal(rows, inputs)
    turns = math.ceil(DISTINCT_BYTES / (2 * (outputs * inputs + rows * (outputs + inputs))))
    yield "linear", [partial(linear, source, weight(outputs, inputs)) for _ in range(turns)]


def dense(rows: int, hidden: int, width: int) -> Peers:
    source, gate_up, down = normal(rows, hidden), weight(2 * width, hidden), weight(hidden, width)
    yield "linear + SwiGLU", [lambda: linear(swiglu(linear(source, gate_up)), down)]


def experts() -> Peers:
    source, shares = normal(CHUNK, HIDDEN), normal(CHUNK, 1, CHOSEN)
    gate_up, down = weight(EXPERTS, 2 * EXPERT_WIDTH, HIDDEN).mT, weight(EXPERTS, HIDDEN, EXPERT_WIDTH).mT
    order = (torch.arange(CHUNK * CHOSEN, device="cuda") % EXPERTS).argsort(stable=True)
    rows, places = order // CHOSEN, order.argsort()
    ends = torch.arange(1, EXPERTS + 1, device="cuda", dtype=torch.int32) * (CHUNK * CHOSEN // EXPERTS)
    gathered, hidden = source[rows], normal(CHUNK * CHOSEN, EXPERT_WIDTH)

    def products() -> object:
        return grouped_mm(gathered, gate_up, offs=ends), grouped_mm(hidden, down, offs=ends)

    def whole() -> Tensor:
        results = grouped_mm(swiglu(grouped_mm(source[rows], gate_up, offs=ends)), down, offs=ends)
        return shares @ results[places].view(CHUNK, CHOSEN, HIDDEN)

    yield "two grouped GEMMs alone", [products]
    yield "with gather, SwiGLU and sum", [whole]


CASES = {
    "experts 512 x 320": experts(),
    "head 1": product(1, 151936, 4096),
    **{f"queries {rows}": product(rows, HEADS, HIDDEN) for rows in (1, 8, 32, CHUNK)},
    **{f"output {rows}": product(rows, HIDDEN, HEADS) for rows in (1, 8, 32, CHUNK)},
    "Qwen3-8B FFN 8192": dense(8192, 4096, 12288),
}


def run_all(calls: list[Call]) -> None:
    for call in calls:
        call()


def main() -> None:
    for case, peers in CASES.items():
        for peer, calls in peers:
            elapsed = milliseconds(partial(run_all, calls)) / len(calls)
            print(json.dumps({"case": case, "by": peer, "ms": elapsed}), flush=True)


if __name__ == "__main__":
    main()
