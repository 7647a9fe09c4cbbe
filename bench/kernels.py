"""Times each GPU kernel beside PyTorch's best, in one run, and prints a Markdown table.

A case's peers are in bf16, whatever the format after the comma in its name.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

FAMILIES = ("product", "attention")
Result = dict[str, Any]


def results_of(*command: str | Path) -> list[Result]:
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def table_row(ours: Result, portable: list[Result], peers: list[Result]) -> list[str]:
    case, ms = ours["case"], ours["ms"]
    rates = [f"{ours['flops'] / ms / 1e9:.0f}", f"{ours['bytes'] / ms / 1e6:.0f}"]
    fallback = next((f"{result['ms']:.4g}" for result in portable if result["case"] == case), "")
    rivals = sorted((peer for peer in peers if peer["case"] == case.split(",")[0]), key=lambda peer: peer["ms"])
    listed = "; ".join(f"{peer['by']} {peer['ms']:.4g}" for peer in rivals)
    return [case, f"{ms:.4g}", *rates, fallback, listed, f"{rivals[0]['ms'] / ms:.2f}" if rivals else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="where the benchmarks were built")
    parser.add_argument("--only", choices=FAMILIES)
    arguments = parser.parse_args()
    print("| Case | ms | TFLOP/s | GB/s | Portable, ms | PyTorch, ms | Speed-up over its best |")
    print("|---" * 7 + "|")
    for family in [arguments.only] if arguments.only else FAMILIES:
        binary = (arguments.bin / f"{family}_bench").absolute()
        hopper, portable = results_of(binary, "hopper"), results_of(binary, "portable")
        peers = results_of(sys.executable, Path(__file__).with_name(f"{family}_peers.py"))
        for result in hopper:
            print("|", " | ".join(table_row(result, portable, peers)), "|", flush=True)


if __name__ == "__main__":
    main()
