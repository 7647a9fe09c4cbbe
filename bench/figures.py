"""Measure the plot and the last section of docs/figures.md anew, on a GPU of 80 GB.

It needs only engine_bench and matplotlib: python bench/figures.py build/bin/engine_bench docs
"""

import dataclasses
import json
import shlex
import subprocess
import sys
import types
from pathlib import Path

# Without its __init__, the package needs no compiled module.
sys.modules["hysparse"] = types.ModuleType("hysparse")
sys.modules["hysparse"].__path__ = [str(Path(__file__).parents[1] / "python/hysparse")]

from hysparse.bench.plot import draw  # noqa: E402
from hysparse.bench.report import Report  # noqa: E402

HEADING = "## Large shapes on a GPU"
FORMATS = "--kv-dtype fp8 --quantize fp8 --quantize-experts int4 --group-size 128"
LARGE = "--model hysparse2-80b $FORMATS"
CURVE = "--context 16k,64k,128k,1M --decode-tokens 16 --measure-up-to 128k"
BASELINES = [("hysparse2", "exit"), ("hysparse2", "all"), ("hysparse", "exit"), ("hybrid-swa", "exit")]
OURS = f"{LARGE} --context 16k,64k,128k,1M"
CURVES = [OURS, *(f"--model {name}-80b $FORMATS --prefill {prefill} {CURVE}" for name, prefill in BASELINES)]
LENGTHS = [
    OURS,
    f"{LARGE} --quantize-activations --context 1M",
    f"{LARGE} --portable-kernels --context 128k",
    *(
        f"--model qwen3-8b {formats}--context 1k,8k"
        for formats in (
            "",
            "--quantize fp8 --quantize-activations ",
            "--quantize int4 ",
            "--quantize int4 --group-size 128 ",
        )
    ),
    "--model qwen3-30b-a3b --context 1k --batch 1,2,4,8,16,32,64 --decode-tokens 32",
    "--model qwen3-30b-a3b --quantize int4 --group-size 128 --context 1k --batch 1,4,16",
    "--model qwen3.8-27b --context 8k",
    "--model qwen3.8-27b --quantize int4 --context 1k,8k",
    *(f"--model gemma-4-e4b --prefill {prefill} --context 8k" for prefill in ("all", "demand")),
    "--model kolibri-1.1 --quantize-experts int4 --group-size 128 --context 255k",
]
LENGTH_COLUMNS = ["context", "batch", "first_token_s", "decode_tokens_per_s", "cache_bytes", "decode_share"]
AGENTS = [
    f"edit {LARGE} --context 1M",
    f"trace {LARGE} --context 200k --turns 12",
    f"mixed {LARGE} --context 1M --batch 32",
]
LEFT_OUT = {"host_peak_bytes", "turns"}


def table(report, rows):
    header, cells = dataclasses.replace(report, rows=rows).table()
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *cells])


def section(reports):
    first = reports[OURS]
    lengths = [
        {"hysparse bench": f"`{run}`" * (index == 0)} | {name: row[name] for name in LENGTH_COLUMNS}
        for run in LENGTHS
        for index, row in enumerate(reports[run].rows)
    ]
    parts = [
        HEADING,
        f"`bench/figures.py` writes this section, from single runs on one {first.device}, with **random weights** and\n"
        f"token ids. `$FORMATS` is `{FORMATS}`.\n{first.about_limits()}",
        table(first, lengths),
    ]
    for run in AGENTS:
        rows = [{name: value for name, value in row.items() if name not in LEFT_OUT} for row in reports[run].rows]
        parts += [f"    hysparse bench {run}", table(first, rows)]
    return "\n\n".join(parts) + "\n"


def main(program, folder):
    reports = {}
    for run in dict.fromkeys(CURVES + LENGTHS + AGENTS):
        output = subprocess.check_output([program, *shlex.split(run.replace("$FORMATS", FORMATS))], text=True)
        print(run, output, sep="\n", flush=True)
        reports[run] = Report(**json.loads(output))
    page = Path(folder, "figures.md")
    page.write_text(page.read_text(encoding="utf-8").partition(HEADING)[0] + section(reports), encoding="utf-8")
    draw([reports[run] for run in CURVES], Path(folder, "first-token.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
