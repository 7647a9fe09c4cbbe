"""SmolLM2-135M on the CPU beside llama.cpp, with the same threads and formats. Needs `pip install gguf safetensors`.

python bench/cpu_llama_cpp.py --llama-bin DIR [--parts speed perplexity memory] [--formats F16 Q8_0 Q4_0] [--hybrid]
python bench/cpu_llama_cpp.py --llama-bin DIR --files GGUF... [--original MODEL] [--windows N]
"""

import argparse
import dataclasses
import json
import math
import os
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from cpu_gguf import gguf_files
from cpu_measure import MB, in_fresh_process, print_ratio, run_engine

from hysparse import Engine, EngineOptions
from hysparse.checkpoint import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama.cpp keeps a 16-bit cache, and gives quantised products INT8 inputs. At four bits, both engines keep the
# embedding in eight.
FORMATS = {
    "F16": {},
    "Q8_0": {"quantize": "int8", "quantize_activations": True},
    "Q4_0": {"quantize": "int4", "group_size": 32, "quantize_activations": True},
}
DECODE_TOKENS = 128
WINDOW = 512  # of perplexity: llama.cpp scores the second half of each
MEMORY_CONTEXT = 8192


@dataclasses.dataclass
class Pair:
    """One format in both engines."""

    name: str
    options: EngineOptions
    tools: Path
    gguf: Path
    windows: int

    def command(self, tool: str, *arguments: object) -> list[str]:
        return [str(each) for each in (self.tools / tool, "-m", self.gguf, "-t", self.options.threads, *arguments)]

    def llama_rate(self, prompt: int, new_tokens: int, repeats: int) -> float:
        """Its best run, with flash attention on or off."""
        arguments = ["-p", prompt, "-n", new_tokens, "-r", repeats, "-fa", "0,1", "-o", "json"]
        command = self.command("llama-bench", *arguments, *(["--no-warmup"] if repeats == 1 else []))
        tests = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return max(max(test["samples_ts"]) for test in tests)


def compare_speed(pair: Pair) -> None:
    for length, repeats in (
        [(512, 2)] if pair.gguf.stat().st_size > 500 * MB or pair.options.random_weights else [(512, 3), (4096, 1)]
    ):
        ours = length / min(run.prefill_seconds for run in run_engine(pair.options, length, repeats=repeats))
        theirs = pair.llama_rate(length, 0, repeats)
        print_ratio(f"{pair.name} prefill of {length}", (ours, theirs), "tokens/s")
    ours = DECODE_TOKENS / min(run.decode_seconds for run in run_engine(pair.options, 1, DECODE_TOKENS, 3))
    print_ratio(f"{pair.name} decode", (ours, pair.llama_rate(0, DECODE_TOKENS, 3)), "tokens/s")


def _perplexity(options: EngineOptions, text: str, windows: int) -> float:
    logprobs = []
    with Engine(options) as engine:
        ids = engine.tokenizer.encode(text)
        for start in range(0, windows * WINDOW, WINDOW):
            window = ids[start : start + WINDOW]
            scored = engine.generate(window, max_tokens=1, prompt_logprobs=True, scored_tokens=WINDOW // 2 - 1)
            logprobs += [token.logprob for token in scored.prompt_logprobs]
    return math.exp(-statistics.fmean(logprobs))


def compare_perplexity(pair: Pair) -> None:
    text = "\n".join(topics[name] for name in ("execmodel", "types", "import", "calls"))  # Python's own manual
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        command = pair.command(
            "llama-perplexity", "-f", file.name, "-c", WINDOW, "-b", WINDOW, "--chunks", pair.windows
        )
        log = subprocess.run([*command, "--no-escape"], capture_output=True, check=True, text=True).stderr
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])
    print_ratio(
        f"{pair.name} perplexity", (in_fresh_process(_perplexity, pair.options, text, pair.windows), theirs), ""
    )


def compare_memory(pair: Pair) -> None:
    # llama.cpp clears its whole cache at the start, so a short prompt gives a lower bound on its peak.
    command = pair.command("llama-completion", "-c", MEMORY_CONTEXT, "-p", "word " * WINDOW, "-n", 1, "-no-cnv")
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command[0])
    (ours,) = run_engine(pair.options, MEMORY_CONTEXT - 1)
    print_ratio(f"{pair.name} peak memory at 8k", (ours.peak_bytes / MB, usage.ru_maxrss * 1024 / MB), "MB")


def compare_size(pair: Pair) -> None:
    (ours,) = run_engine(dataclasses.replace(pair.options, memory=64 * MB), 1)
    for name, size in (("weights", ours.weight_bytes), ("peak while loading", ours.peak_bytes)):
        print_ratio(f"{pair.name} {name}, and the file", (size / MB, pair.gguf.stat().st_size / MB), "MB")


PARTS = {"size": compare_size, "speed": compare_speed, "perplexity": compare_perplexity, "memory": compare_memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-bin", type=Path, required=True, help="the folder of llama-bench and its siblings")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--hybrid", action="store_true", help="the speed of qwen3.5-0.8b instead, with random weights")
    parser.add_argument("--files", nargs="+", type=Path, help="both engines load these instead")
    parser.add_argument("--original", help="but hysparse loads this, with --quantize int4")
    parser.add_argument("--windows", type=int, default=16, help="of perplexity")
    arguments = parser.parse_args()
    common = EngineOptions(device="cpu", dtype="bf16", reuse="off", threads=arguments.threads)
    if arguments.files:
        rounding = {"quantize": "int4" if arguments.original else "none", "quantize_activations": True}
        runs = ((file.stem, file, {"model": arguments.original or str(file), **rounding}) for file in arguments.files)
    else:
        folder = None if arguments.hybrid else locate(EngineOptions(model=MODEL))
        model = {"model": str(folder or "qwen3.5-0.8b"), "random_weights": arguments.hybrid}
        files = gguf_files(folder, arguments.formats, arguments.llama_bin)
        runs = ((name, file, model | FORMATS[name]) for name, file in files)
    print(f"{'':<44}{'hysparse':>10}{'llama.cpp':>10}")
    for name, file, options in runs:
        for part in ["speed"] if arguments.hybrid else arguments.parts:
            PARTS[part](
                Pair(name, dataclasses.replace(common, **options), arguments.llama_bin, file, arguments.windows)
            )


if __name__ == "__main__":
    main()
