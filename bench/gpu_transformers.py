"""Prefill and decode in Qwen3-8B's shape, with random bf16 weights, beside Transformers on the same GPU.

python bench/gpu_transformers.py
"""

import json
import subprocess
import sys
import time

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

CONTEXT = 8192
STEPS = 32


def time_transformers() -> dict[str, float]:
    """Its eager forward pass with SDPA and a dynamic cache, as `generate` runs it by default."""
    config = Qwen3Config(
        vocab_size=151936,
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, CONTEXT), device="cuda")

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
    command = ["bench", "--model", "qwen3-8b", "--device", "cuda", "--context", str(CONTEXT), "--json"]
    subprocess.run([sys.executable, "-m", "hysparse", *command], check=True)
    print(json.dumps({"by": "transformers", "context": CONTEXT, **time_transformers()}))
