"""Times products with sparse weights beside our dense kernel and, on a GPU, cuSPARSE's CSR. Prints a Markdown table."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from kernels import Result, results_of

ZEROS = (0.5, 0.7, 0.9)
ROTATED_BYTES = 128 << 20  # so that no cache holds the weights


def cusparse(outputs: int, inputs: int, row_counts: list[int]) -> Iterator[Result]:
    """PyTorch's CSR products are cuSPARSE's. The zeros lie anywhere, and indices have 32 bits."""
    import torch
    from triton.testing import do_bench_cudagraph

    torch.sparse.check_sparse_tensor_invariants.disable()
    for zeros in ZEROS:
        for dtype in (torch.bfloat16, torch.float32):
            weights = torch.randn(outputs, inputs, device="cuda") * (
                torch.rand(outputs, inputs, device="cuda") >= zeros
            )
            csr = weights.to_sparse_csr()
            parts = (csr.crow_indices().int(), csr.col_indices().int(), csr.values().to(dtype))
            copies = -(-ROTATED_BYTES // sum(part.nbytes for part in parts))
            matrices = [torch.sparse_csr_tensor(*(part.clone() for part in parts), csr.shape) for _ in range(copies)]
            for rows in row_counts:
                columns = torch.randn(inputs, rows, device="cuda", dtype=dtype).squeeze(1)
                ms = do_bench_cudagraph(lambda: [each @ columns for each in matrices], rep=3, return_mode="median")  # noqa: B023
                name = {torch.bfloat16: "bf16", torch.float32: "f32"}[dtype]
                yield {"case": f"{rows} rows", "by": f"cuSPARSE CSR {zeros:.0%}, {name}", "ms": ms / copies}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="where the benchmarks were built")
    parser.add_argument("--device", choices=("cpu", "cuda", "portable"), default="cuda")
    parser.add_argument("--shape", type=int, nargs=2, default=[12288, 4096], metavar=("OUTPUTS", "INPUTS"))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 64, 4096])
    arguments = parser.parse_args()
    binary = (arguments.bin / "sparse_bench").absolute()
    results = results_of(binary, arguments.device, *map(str, arguments.shape + arguments.rows))
    if arguments.device == "cuda":
        results += cusparse(*arguments.shape, arguments.rows)
    times: dict[str, list[str]] = {}
    for result in results:
        times.setdefault(result["by"], []).append(f"{1000 * result['ms']:,.1f}")
    print("| Weights |", " | ".join(f"{rows} rows, µs" for rows in arguments.rows), "|")
    print("|---" * (1 + len(arguments.rows)) + "|")
    for name, cells in times.items():
        print("|", " | ".join([name, *cells]), "|")


if __name__ == "__main__":
    main()
