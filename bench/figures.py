"""Measure docs/figures.md and the README's plot anew, on a GPU of 80 GB. It needs only engine_bench and matplotlib.

python bench/figures.py build/bin/engine_bench docs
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

FORMATS = "--kv-dtype fp8 --quantize fp8 --quantize-experts int4 --group-size 128"
LARGE = f"--model hysparse2-80b {FORMATS}"
CURVE = "--context 16k,64k,128k,1M --decode-tokens 16"
BASELINES = [("hysparse2", "exit"), ("hysparse2", "all"), ("hysparse", "exit"), ("hybrid-swa", "exit")]
CURVES = [
    f"{LARGE} --context 16k,64k,128k,1M",
    *(f"--model {name}-80b {FORMATS} --prefill {prefill} {CURVE} --measure-up-to 128k" for name, prefill in BASELINES),
]
SECTIONS = {
    "The 80B shapes": CURVES,
    "HySparse2 with FP8 activations, and with the portable kernels": [
        f"{LARGE} --quantize-activations --context 1M",
        f"{LARGE} --portable-kernels --context 128k",
    ],
    "HySparse2 in an agent's work": [
        f"edit {LARGE} --context 1M",
        f"trace {LARGE} --context 200k --turns 12",
        f"mixed {LARGE} --context 1M --batch 32",
    ],
    "Qwen3-8B": [
        f"--model qwen3-8b {formats} --context 1k,8k"
        for formats in (
            "",
            "--quantize fp8 --quantize-activations",
            "--quantize int4",
            "--quantize int4 --group-size 128",
        )
    ],
    "Qwen3-30B-A3B": [
        "--model qwen3-30b-a3b --context 1k --batch 1,2,4,8,16,32,64 --decode-tokens 32",
        "--model qwen3-30b-a3b --quantize int4 --group-size 128 --context 1k --batch 1,4,16",
    ],
    "Other shapes": [
        "--model qwen3.8-27b --context 8k",
        "--model qwen3.8-27b --quantize int4 --context 1k,8k",
        *(f"--model gemma-4-e4b --prefill {prefill} --context 8k" for prefill in ("all", "demand")),
        "--model kolibri-1.1 --quantize-experts int4 --group-size 128 --context 255k",
    ],
}
LEFT_OUT = {"host_peak_bytes", "turns"}


def table(report):
    rows = [{name: value for name, value in row.items() if name not in LEFT_OUT} for row in report.rows]
    header, cells = dataclasses.replace(report, rows=rows).table()
    lines = [header, ["---"] * len(header), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(program, folder):
    reports, parts = {}, []
    for title, runs in SECTIONS.items():
        parts.append(f"## {title}")
        for run in runs:
            reports[run] = Report(**json.loads(subprocess.check_output([program, *shlex.split(run)])))
            parts += [f"    hysparse bench {' '.join(run.split())}", table(reports[run])]
            print(*parts[-2:], sep="\n", flush=True)
    first = reports[CURVES[0]]
    opening = (
        f"# Figures\n\n`bench/figures.py` writes this page, from single runs on one {first.device}, with\n"
        "**random weights** and random token ids. [cli.md](cli.md#bench) explains the columns.\n"
        + first.about_limits().replace("this run:", "each run, such as")
    )
    Path(folder, "figures.md").write_text("\n\n".join([opening, *parts]) + "\n", encoding="utf-8")
    draw([reports[run] for run in CURVES], Path(folder, "first-token.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
