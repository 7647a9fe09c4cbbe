"""Prefill and decode in a preset's shape, with random bf16 weights, beside Transformers on the same GPU.

python bench/gpu_transformers.py qwen3-8b|qwen3.8-27b [ENGINE_BENCH]
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

CONTEXT = 8192
STEPS = 32
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-8b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "qwen3.8-27b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
    },
}


def seconds_of(work: Callable[[], object], repeats: int = 10) -> float:
    work()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def limits() -> dict[str, float]:
    """A copy's reads and writes both count."""
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    source, target = (torch.zeros(1 << 31, device="cuda", dtype=torch.uint8) for _ in range(2))
    return {
        "cublas_tflops": 2 * 8192**3 / seconds_of(lambda: square @ square) / 1e12,
        "copy_gb_per_s": 2 * source.numel() / seconds_of(lambda: target.copy_(source)) / 1e9,
    }


def time_transformers(shape: dict[str, Any]) -> dict[str, float]:
    """Its eager forward pass with SDPA and a dynamic cache, as `generate` runs it by default."""
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16).eval()
    prompt = torch.randint(shape["vocab_size"], (1, CONTEXT), device="cuda")

    def timed(steps: int) -> tuple[float, float]:
        times, ids, cache = [time.perf_counter()], prompt, None
        for _ in range(1 + steps):
            output = model(ids, past_key_values=cache, logits_to_keep=1)
            ids, cache = output.logits.argmax(-1), output.past_key_values
            ids.item()
            times.append(time.perf_counter())
        return times[1] - times[0], steps / (times[-1] - times[1])

    with torch.inference_mode():
        timed(STEPS)  # the same lengths, since kernels are chosen for each on first use
        first_token, rate = timed(STEPS)
    return {"first_token_s": first_token, "tokens_per_s": rate}


if __name__ == "__main__":
    preset, program = [*sys.argv[1:], "build/bin/engine_bench"][:2]
    subprocess.run([program, "--model", preset, "--context", str(CONTEXT)], check=True)
    print(json.dumps({"by": "pytorch", **limits()}))
    print(json.dumps({"by": "transformers", "context": CONTEXT, **time_transformers(SHAPES[preset])}))
